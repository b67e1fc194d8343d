"""The `tools` and `tool_choice` options, in OpenAI's form."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gpt3dist.arguments import require
from gpt3dist.errors import Argument, ArgumentError
from gpt3dist.text.markers import Tool

Json = dict[str, Any]

MAX_TOOLS = 128  # as at OpenAI
_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_COMBINATIONS = {"$ref", "allOf", "anyOf", "oneOf"}


def plain_json(name: str, value: Any) -> Any:
    """A copy that its owner cannot change afterwards, and that a template cannot call into."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except RecursionError:
        raise ArgumentError(Argument(name), " is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise ArgumentError(Argument(name), f" cannot be written as JSON: {error}") from error


def check_tools(name: str, value: Any) -> list[Json]:
    require(isinstance(value, list | tuple), TypeError, name, "a list", value)
    if len(value) > MAX_TOOLS:
        raise ArgumentError(Argument(name), f" may have {MAX_TOOLS} entries, not {len(value)}")
    tools, names = plain_json(name, value), set()
    for index, tool in enumerate(tools):
        place = f"{name}[{index}]"
        match tool:
            case {"type": "function", "function": {"name": str(called)} as function}:
                fits = bool(_NAME.fullmatch(called)) and called not in names
                wanted = "unique, and of letters, digits, _, . and -"
                require(fits, ValueError, f"{place}.function.name", wanted, called)
                names.add(called)
            case _:
                wanted = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
                require(False, ValueError, place, wanted, tool)
        schema = function.get("parameters") or {}
        fits = isinstance(schema, dict) and schema.get("type", "object") == "object"
        fits = fits and isinstance(schema.get("properties", {}), dict)
        require(fits, ValueError, f"{place}.function.parameters", "an object's schema", schema)
    return tools


def check_tool_choice(name: str, value: Any) -> str | Json:
    match value:
        case "auto" | "none" | "required":
            return value
        case str(called) | {"type": "function", "function": {"name": str(called)}}:
            return {"type": "function", "function": {"name": called}}
    raise ArgumentError(Argument(name), ' must be "auto", "none", "required" or name a function')


def callable_tools(tools: Sequence[Json] | None, choice: str | Mapping[str, Any]) -> list[Tool]:
    functions = [tool["function"] for tool in tools or () if choice != "none"]
    if not isinstance(choice, str):
        functions = [f for f in functions if f["name"] == choice["function"]["name"]]
    if not functions and choice not in ("auto", "none"):
        wanted = "a function" if isinstance(choice, str) else repr(choice["function"]["name"])
        raise ArgumentError(Argument("tool_choice"), f" needs {wanted} in ", Argument("tools"))
    return [Tool(f["name"], _closed(f.get("parameters")), bool(f.get("strict"))) for f in functions]


def _closed(parameters: Json | None) -> str:
    """A function takes only the parameters that it lists, unless it says otherwise."""
    schema: Json = {"type": "object"} | (parameters or {"properties": {}})
    if "properties" in schema and not schema.keys() & _COMBINATIONS:
        schema.setdefault("additionalProperties", False)
    return json.dumps(schema)
