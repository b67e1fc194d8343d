"""Which columns of the input hold the prompt and the id, and templates that join several."""

import functools
import json
import string
from collections.abc import Collection, Mapping

from gpt3dist.jobs.fields import MISSING


def find_column(columns: Collection[str], name: str) -> str | None:
    """The column of that name, or else the only one that has it in another letter case."""
    if name in columns:
        return name
    matches = [column for column in columns if column.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else None


def default_prompt_column(columns: Collection[str]) -> str | None:
    """`prompt`, or else `messages` or `text` if only one of them is there."""
    if column := find_column(columns, "prompt"):
        return column
    others = [column for name in ("messages", "text") if (column := find_column(columns, name))]
    return others[0] if len(others) == 1 else None


@functools.lru_cache(maxsize=4)
def _parse(template: str) -> list[tuple[str, str | None]]:
    """Pairs of literal text and the column that follows it. Unlike str.format, it runs nothing."""
    advice = "write a column as {name}, and a brace as {{ or }}"
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"the template cannot be read ({error}); {advice}") from None
    for _, name, spec, conversion in parts:
        if name == "" or spec or conversion:
            raise ValueError(f"the template has braces that hold no column's name; {advice}")
    if not any(name for _, name, _, _ in parts):
        raise ValueError(f"the template names no column, so all rows would be the same; {advice}")
    return [(literal, name) for literal, name, _, _ in parts]


def template_columns(template: str) -> list[str]:
    return [name for _, name in _parse(template) if name]


def render(template: str, fields: Mapping[str, str]) -> str:
    """`fields` hold JSON text. A string goes in without its quotes, and the rest as written."""
    pieces = []
    for literal, name in _parse(template):
        pieces.append(literal)
        if name:
            value = fields.get(find_column(fields, name) or name, "null")
            if value in MISSING:
                raise ValueError(f'the row has no value for "{name}", which the template needs')
            pieces.append(json.loads(value) if value.startswith('"') else value)
    return "".join(pieces)
