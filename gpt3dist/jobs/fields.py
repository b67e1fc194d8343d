"""Splitting a JSON row into its fields without converting their values.

Parsing and writing a value again would turn 1.10 into 1.1 and round long decimals, and a row that
is damaged further on would lose its id.
"""

import json
import re
from collections.abc import Container
from typing import NamedTuple

MAX_DEPTH = 100  # of one field; far below the depth at which Python's JSON parser gives up
MISSING = ("null", "NaN")  # what table libraries write for a value that a row lacks

_SPACE = r"[ \t\r\n]*+"
_START = re.compile(rf"{_SPACE}\{{{_SPACE}")
_COLON = re.compile(rf"{_SPACE}:{_SPACE}")
_SEPARATOR = re.compile(rf"{_SPACE}([,}}]){_SPACE}")
# The closing quote is optional, so that an unfinished string is scanned once.
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]')
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}
_DECODER = json.JSONDecoder(parse_int=str)  # int() refuses more than 4,300 digits


class Fields(NamedTuple):
    written: dict[str, str]  # each value's JSON text, for the fields that could be read
    is_object: bool  # the whole row is one JSON object
    problem: str | None  # why the row cannot run


def split_fields(text: str) -> Fields:
    written: dict[str, str] = {}
    names, problem = set(), None
    may_be_deep = text.count("[") + text.count("{") > MAX_DEPTH
    match = _START.match(text)
    while match and text.startswith('"', match.end()):
        try:
            name, end = _DECODER.raw_decode(text, match.end())
            if not (colon := _COLON.match(text, end)):
                break
            start = colon.end()
            end, depth = _nesting(text, start) if may_be_deep else (start, 0)
            if depth <= MAX_DEPTH:
                end = _DECODER.raw_decode(text, start)[1]
        except json.JSONDecodeError:
            break
        # A value counts only with its separator: `"id": 12` may be what is left of 123.
        if not (match := _SEPARATOR.match(text, end)):
            break
        if name in names:
            problem = f"the row has two fields named {name[:60]!r}"
            written.pop(name, None)
        elif depth > MAX_DEPTH:
            problem = f"the field {name[:60]!r} is nested more than {MAX_DEPTH} levels deep"
        else:
            written[name] = text[start:end]
        names.add(name)
        if match[1] == "}":
            if match.end() == len(text):
                return Fields(written, True, problem)
            break
    return Fields(written, False, problem or _syntax_problem(text))


def unused_name(name: str, taken: Container[str]) -> str:
    """For a field of the input whose name the output needs for itself."""
    while name in taken:
        name = f"input_{name}"
    return name


def _nesting(text: str, start: int) -> tuple[int, int]:
    """Where the array or object at `start` ends, and its depth; 0 for any other value."""
    if not text.startswith(("[", "{"), start):
        return start, 0
    depth = deepest = 0
    for token in _STRING_OR_BRACKET.finditer(text, start):
        depth += _DEPTH_CHANGE.get(token[0], 0)
        deepest = max(deepest, depth)
        if not depth:
            return token.end(), deepest
    return len(text), deepest


def _syntax_problem(text: str) -> str:
    try:
        _DECODER.decode(text)
    except json.JSONDecodeError as error:
        return f"the row is not JSON (column {error.colno}: {error.msg})"
    except RecursionError:
        return f"the row is nested more than {MAX_DEPTH} levels deep"
    return 'the row must be a JSON object such as {"prompt": "..."}'
