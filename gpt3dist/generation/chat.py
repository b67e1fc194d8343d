"""From a call's chat options to the template's variables, and to the format of the reply."""

import json
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gpt3dist.errors import Argument, ArgumentError
from gpt3dist.generation.options import Options
from gpt3dist.generation.tools import callable_tools
from gpt3dist.text import Tokenizer
from gpt3dist.text.markers import PLAIN_CALL, ReplyFormat, ReplyStart

if TYPE_CHECKING:
    from gpt3dist.text.chat import ChatTemplate

_KWARGS, _EFFORT = Argument("chat_template_kwargs"), Argument("reasoning_effort")
_SET_BY_OPTIONS = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_SWITCHES = ("enable_thinking", "thinking")  # templates' names for reasoning on or off
_TAIL_TOKENS = 16  # of a prompt: enough for an empty pair of reasoning markers


def template_variables(options: Options, template: "ChatTemplate") -> dict[str, Any]:
    """A setting that the template would not read is refused."""
    variables, effort = dict(options.chat_template_kwargs or {}), options.reasoning_effort
    can_reason = template.reasoning_markers or (
        variables and "enable_thinking" in template.variables
    )
    if variables.get("enable_thinking") is False and not can_reason:  # which asks for nothing
        del variables["enable_thinking"]
    for name in variables:
        if name in _SET_BY_OPTIONS or name in template.token_variables:
            raise ArgumentError(_KWARGS, f" may not set {name!r}")
        if name not in template.variables:
            raise ArgumentError(_KWARGS, f" has {name!r}, which the chat template does not read")
    if effort:
        if name := next((n for n in (_EFFORT, *_SWITCHES) if n in template.variables), ""):
            value = effort if name == _EFFORT else effort != "none"
            if variables.setdefault(str(name), value) != value:
                raise ArgumentError(_EFFORT, f" contradicts {name!s} in ", _KWARGS)
        elif effort != "none" or template.reasoning_markers:
            raise ArgumentError(_EFFORT, " cannot be set: the chat template has no such setting")
    if callable_tools(options.tools, options.tool_choice):
        if options.tool_choice == "auto" and not template.call_markers:
            raise ArgumentError(
                Argument("tool_choice"),
                ' "auto" needs a chat template with a known format for calling ',
                Argument("tools"),
                ', and this model has none; use "required" or name a function',
            )
        variables["tools"] = options.tools
    return variables


def reply_start(tokenizer: Tokenizer, prompt: list[int], continued: str | None) -> ReplyStart:
    """`continued` is the content of the last message, if the reply goes on with it."""
    if not (markers := tokenizer.chat_template.reasoning_markers):
        return "start" if continued is None else "answer"
    if continued is not None:
        is_open = continued.rfind(markers.opening) > continued.rfind(markers.closing)
        return "reasoning" if is_open else "answer"
    tail = tokenizer.decode(prompt[-_TAIL_TOKENS:], skip_special_tokens=False).rstrip()
    if tail.endswith(markers.opening):
        return "reasoning"
    empty = rf"{re.escape(markers.opening)}\s*{re.escape(markers.closing)}$"
    return "answer" if re.search(empty, tail) else "start"


def reply_format(
    options: Options, template: "ChatTemplate", start: ReplyStart
) -> ReplyFormat | None:
    """None if the whole reply is its answer."""
    tools = callable_tools(options.tools, options.tool_choice)
    for name in ("choices", "regex"):
        if getattr(options, name) is not None:
            if tools:
                raise ArgumentError(Argument(name), " cannot be used with ", Argument("tools"))
            return None
    reasoning = None if start == "answer" else template.reasoning_markers
    if not (tools or reasoning):
        return None
    calls, schema = template.call_markers or PLAIN_CALL, options.json_schema
    named = not isinstance(options.tool_choice, str)
    if named or not options.parallel_tool_calls:
        calls = replace(calls, separator=())
    required = named or options.tool_choice == "required"
    if schema is not None and tools and not required and calls.trigger[0].startswith("{"):
        problem = " cannot be told from this model's calls to ", Argument("tools")
        raise ArgumentError(Argument("json_schema"), *problem, "; give one of the two")
    if not (schema is None or isinstance(schema, str)):
        schema = json.dumps(dict(schema))
    return ReplyFormat(start, reasoning, calls, tuple(tools), required, schema)
