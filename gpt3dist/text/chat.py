"""Chat templates. They come with a checkpoint, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gpt3dist.errors import CheckpointError
from gpt3dist.text.settings import Settings


def render_chat(settings: Settings, messages: Sequence[Mapping[str, Any]]) -> str:
    if settings.chat_template is None:
        raise ValueError(
            "chat needs a chat template, and this tokenizer has none; use a plain prompt, or put "
            "a chat_template.jinja beside the tokenizer's files"
        )
    template = _compile(settings.chat_template)
    try:
        # Through JSON, so that the template sees plain data and no object with methods.
        plain = json.loads(json.dumps([_without_nulls(message) for message in messages]))
    except (AttributeError, TypeError, ValueError):
        plain = None
    if not plain or not all(isinstance(message.get("role"), str) for message in plain):
        raise ValueError('chat messages must be a list of {"role": ..., "content": ...} objects')
    tokens = {role: token for role, token in settings.roles.items() if token}
    try:
        return template.render(
            messages=plain, add_generation_prompt=True, tools=None, documents=None, **tokens
        )
    except Exception as error:  # a template is a program, and may fail in any way
        raise ValueError(f"The chat template refused these messages: {error}") from error


def _without_nulls(message: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if value is not None}


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this one does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(
            f"The chat template is damaged at line {error.lineno}: {error.message}"
        ) from error
