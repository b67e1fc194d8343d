"""A JSON schema in the form that llguidance is given."""

import json
import math
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import partial
from typing import Any

from gpt3dist.generation.constraints.special import SpecialNames

Json = dict[str, Any]

# Free whitespace lets a model pad without end, and beams differ by nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_WHOLE = 2**53  # llguidance holds numbers as doubles, which have every integer up to here
# Keywords whose values are data, and those whose values are schemas under names of the user's.
_DATA = {"const", "enum", "default", "examples", "x-guidance"}
_NAMED = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
# Each inclusive bound, with its exclusive form and the side that it limits.
_BOUNDS = {"minimum": ("exclusiveMinimum", -1), "maximum": ("exclusiveMaximum", 1)}
_OPPOSITE = {
    "exclusiveMinimum": ("maximum", "exclusiveMaximum"),
    "exclusiveMaximum": ("minimum", "exclusiveMinimum"),
}


def schema_rule(source: str, names: SpecialNames | None, lenient: bool = False) -> str:
    """The Lark rule for a schema's text. A ValueError says what is wrong with it.

    With `lenient`, keywords that cannot be enforced are passed over, and "oneOf" is "anyOf".
    """
    try:
        schema = json.loads(source.removeprefix("\ufeff"), parse_float=Decimal)
        schema["x-guidance"] = _LAYOUT | schema.get("x-guidance", {})
        if lenient:
            schema["x-guidance"] |= {"lenient": True, "coerce_one_of": True}
    except (AttributeError, TypeError, ValueError, ArithmeticError) as error:
        raise ValueError(f"is not a JSON object: {error}") from error
    for node in _schemas(schema):
        _avoid_whole_exclusive_bounds(node)
        _check_numbers(node)
        if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
            node.pop("uniqueItems", None)
        if names:
            _mark_special_tokens(node, names)
    return f"%json {json.dumps(schema, default=float)}"


def _mark_special_tokens(node: Json, names: SpecialNames) -> None:
    if isinstance(node.get("pattern"), str):
        node["pattern"] = names.mark_pattern(node["pattern"])
    for keyword in node.keys() & {"const", "enum"}:
        node[keyword] = _with_leaves(node[keyword], str, names.mark_text)


def _schemas(node: Any) -> Iterator[Json]:
    if isinstance(node, list):
        for item in node:
            yield from _schemas(item)
    elif isinstance(node, dict):
        yield node
        for keyword, value in node.items():
            if keyword in _NAMED and isinstance(value, dict):
                yield from _schemas([*value.values()])
            elif keyword not in _DATA:
                yield from _schemas(value)


def _with_leaves(value: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_with_leaves(item, kind, change) for item in value]
    if isinstance(value, dict):
        return {key: _with_leaves(item, kind, change) for key, item in value.items()}
    return change(value) if isinstance(value, kind) else value


def _avoid_whole_exclusive_bounds(node: Json) -> None:
    """In a range narrower than 1, such as 0 < x <= 0.5, llguidance allows the excluded integer.

    That bound moves inwards by a millionth of the range or less.
    """
    for exclusive, side in _BOUNDS.values():
        bound = node.get(exclusive)
        if not isinstance(bound, int | Decimal) or not -_WHOLE <= bound <= _WHOLE or bound % 1:
            continue
        others = [node.get(keyword) for keyword in _OPPOSITE[exclusive]]
        widths = [Decimal(bound - x) * side for x in others if isinstance(x, int | Decimal)]
        if 0 < (width := min(widths, default=Decimal(0))) < 1:
            node[exclusive] = bound - side * Decimal(10) ** (width.adjusted() - 6)


def _check_numbers(node: Json) -> None:
    """Refuse a number that llguidance would take for another."""
    for inclusive, (exclusive, side) in _BOUNDS.items():
        for keyword in (inclusive, exclusive):
            value = node.get(keyword)
            # A far limit, such as an int64's, moves inwards to the next double.
            if isinstance(value, int | Decimal) and _WHOLE < value * side < 2**1000:
                near: Any = float(node.pop(keyword))
                if near * side > value * side or (near == value and keyword == exclusive):
                    near = math.nextafter(near, 0)
                if isinstance(other := node.get(inclusive), int | Decimal):
                    near = min(near, other, key=lambda bound: bound * side)
                node[inclusive] = near
    for keyword in node.keys() & {"const", "enum", "multipleOf", *_BOUNDS}:
        _with_leaves(node[keyword], int | Decimal, partial(_check_exact, keyword))
    for keyword, _ in _BOUNDS.values():
        if isinstance(value := node.get(keyword), int | Decimal):
            _check_exact(keyword, value, may_be_large=False)


def _check_exact(keyword: str, number: int | Decimal, may_be_large: bool = True) -> None:
    double = float(Decimal(number))
    # It writes an int64 with all of its digits, and any other double in its shortest form.
    written = Decimal(double) if _WHOLE <= abs(double) < 2**63 else Decimal(repr(double))
    if written != number or (abs(double) >= _WHOLE and not may_be_large):
        raise ValueError(
            f"has {str(number)[:40]} in {keyword}, which cannot be matched exactly: a number may "
            "have 15 significant digits, and an integer may be up to 2**53. "
            "Use a string, or a regex"
        )
