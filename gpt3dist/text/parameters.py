"""A tool's parameters one by one, for the families that do not write arguments as JSON."""

import json
from typing import Any

Json = dict[str, Any]
_MOST_BRANCHES = 256  # also ends a cycle of "$ref"


def branches(schema: Any, root: Json) -> list[Json]:
    """The alternatives of a schema, with "$ref", "anyOf", "oneOf" and lists of types unfolded."""
    found, pending = [], [schema]
    for _ in range(_MOST_BRANCHES):
        match pending.pop() if pending else None:
            case {"$ref": str(reference)}:
                target: Any = root
                for name in reference.split("/")[1:]:
                    target = target.get(name) if isinstance(target, dict) else None
                pending.append(target)
            case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [_] as options}:
                pending += options
            case {"type": [*kinds], **others}:
                pending += [others | {"type": kind} for kind in kinds]
            case dict(node):
                found.append(node)
            case True:
                found.append({})
        if not pending:
            break
    return found


def listed_values(branch: Json) -> list[Any] | None:
    return [branch["const"]] if "const" in branch else branch.get("enum")


def is_free_text(branch: Json) -> bool:
    return branch.get("type", "string") == "string" and listed_values(branch) is None


def value_as_json(text: str, alternatives: list[Json]) -> str:
    """A value is a string, unless it reads as JSON of another type that the schema allows."""
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        value = text
    kinds = {
        type(None): ("null",),
        bool: ("boolean",),
        int: ("integer", "number"),
        float: ("number",),
        list: ("array",),
        dict: ("object",),
    }.get(type(value))
    if kinds and not any(text in (listed_values(branch) or ()) for branch in alternatives):
        takes_text = any(map(is_free_text, alternatives))
        if not takes_text or any(b.get("type", kinds[0]) in kinds for b in alternatives):
            return text
    return json.dumps(text, ensure_ascii=False)
