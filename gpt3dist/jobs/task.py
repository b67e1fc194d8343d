"""From a row to a request, and from its result to a line of output."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt3dist.errors import EngineError, NoRoomError
from gpt3dist.generation.options import CONSTRAINTS, OPTIONS, SCORE_OPTIONS, check_options
from gpt3dist.generation.records import Completion
from gpt3dist.generator import Generator
from gpt3dist.jobs.encoding import escaped, to_json
from gpt3dist.jobs.fields import split_fields
from gpt3dist.jobs.source import MAX_ROW_CHARACTERS, Row

LINE_START = b'{"id": '
ERROR_END = b'"}\n'  # a line with completions ends with a list instead
_MISSING = ("null", "NaN")  # what table libraries write for a value that a row lacks
_RESULT_FIELDS = ("completions", "error")
_SAMPLING = {name for name, option in OPTIONS.items() if option["use"] == "sampling"}
_BEAMS = {name for name, option in OPTIONS.items() if option["use"] == "beams"}
_UNDECODED = re.compile("[\udc80-\udcff]")


class Answer(NamedTuple):
    number: int  # of the row
    line: bytes
    failed: bool
    tokens: int


class Started(NamedTuple):
    row: Row
    head: str  # the output line up to its result
    future: Future[list[Any]]


@dataclass(frozen=True)
class Task:
    """What is to be done with each row. A line depends on this, the model and its row alone."""

    format: str
    options: Mapping[str, Any]  # checked
    score: bool
    numeric_ids: bool = False  # some row has one, so a line number cannot serve as an id
    ignored_settings: Sequence[str] = ()  # the checkpoint's, unless the options name others

    def check(self, generator: Generator) -> None:
        """Raises if the job's own options would fail every row."""
        generator.submit([], **self._with_ignored({**self.options, "score": self.score}))

    def start(self, generator: Generator, rows: list[Row]) -> list[Started]:
        """Rows that have the job's own options go in one call, which is much cheaper."""
        common = {**self.options, "score": self.score}
        started, alike = [], []
        for row in rows:
            fields, problem = self._fields(row)
            head = self._head(row, fields)
            try:
                if problem:
                    raise ValueError(problem)
                prompt, own = (row.text, None) if self.format == "text" else _request(fields)
                options = _seeded(common if own is None else _overridden(common, own), row)
            except (ValueError, TypeError) as error:
                started.append(Started(row, head, _failed(error)))
                continue
            if options is common:
                alike.append((row, head, prompt))
            else:
                options = self._with_ignored(options)
                started.append(Started(row, head, *_submit(generator, [prompt], options)))
        prompts = [prompt for *_, prompt in alike]
        futures = _submit(generator, prompts, self._with_ignored(common)) if alike else []
        return started + [Started(*x[:2], f) for x, f in zip(alike, futures, strict=True)]

    def finish(self, generator: Generator, started: Started) -> Answer:
        """Raises what is not the row's own fault, so that a later run tries the row again."""
        row, head, future = started
        try:
            results = future.result()
            for result in results:
                if isinstance(result, Completion):
                    result.index = row.number
            line = f'{head}, "completions": {to_json(results)}}}\n'
            return Answer(row.number, line.encode(), False, sum(len(x.tokens) for x in results))
        except (ValueError, TypeError, EngineError) as error:
            if isinstance(error, EngineError) and generator.error:
                raise
            # The room varies with tp, so the row leaves it out.
            reason = NoRoomError(error.needed) if isinstance(error, NoRoomError) else error
            message = to_json(f"line {row.line}: {reason}")
            return Answer(row.number, f'{head}, "error": {message}}}\n'.encode(), True, 0)

    def _with_ignored(self, options: dict[str, Any]) -> dict[str, Any]:
        if options["score"] or not self.ignored_settings:
            return options
        return {"ignore_settings": self.ignored_settings} | options

    def _fields(self, row: Row) -> tuple[dict[str, str], str | None]:
        """Each readable field's JSON text, and why the row cannot run, if it cannot."""
        fields, _, problem = ({}, True, None) if self.format == "text" else split_fields(row.text)
        if not row.text.isascii() and _UNDECODED.search(row.text):
            fields = {k: v for k, v in fields.items() if not _UNDECODED.search(k + v)}
            problem = "the row is not UTF-8 text; save the file as UTF-8"
        if row.too_long:
            problem = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"
        return fields, problem

    def _head(self, row: Row, fields: dict[str, str]) -> str:
        """The id and the copied fields, as they were written."""
        if (row_id := fields.get("id", "null")) in _MISSING:
            row_id = "null" if self.numeric_ids else str(row.line)
        copied = "".join(
            f", {to_json(name)}: {value}"
            for name, value in fields.items()
            if name not in ("id", "prompt", "options", *_RESULT_FIELDS)
        )
        return escaped(f'{{"id": {row_id}{copied}')


def _request(fields: dict[str, str]) -> tuple[Any, Any]:
    """A JSON row's prompt, and its own options or None."""
    for name in _RESULT_FIELDS:
        if fields.get(name, "null") not in (*_MISSING, '""', "[]"):
            raise ValueError(f'the field "{name}" is needed for the output; rename it')
    prompt, own = json.loads(fields.get("prompt", "null")), fields.get("options", "null")
    if not isinstance(prompt, str | list):
        raise ValueError('the row needs a "prompt": a string, token ids or messages')
    return prompt, None if own in _MISSING else json.loads(own)


def _submit(
    generator: Generator, prompts: list[Any], options: dict[str, Any]
) -> list[Future[list[Any]]]:
    try:
        return generator.submit(prompts, **options)
    except (ValueError, TypeError) as error:
        if len(prompts) == 1:
            return [_failed(error)]
    return [_submit(generator, [prompt], options)[0] for prompt in prompts]


def _failed(error: Exception) -> Future[list[Any]]:
    future: Future[list[Any]] = Future()
    future.set_exception(error.with_traceback(None))
    return future


def _seeded(options: dict[str, Any], row: Row) -> dict[str, Any]:
    """The row's number makes draws repeatable, and different for copies of a prompt."""
    draws = not (options["score"] or options.get("beam_width") or options.get("temperature") == 0)
    return options | {"seed": row.number} if draws and options.get("seed") is None else options


def _overridden(inherited: dict[str, Any], own: Any) -> dict[str, Any]:
    """The row chooses the kind of request, and inherits only what applies to that kind."""
    if not isinstance(own, dict):
        raise ValueError('"options" must be a JSON object')
    # Table libraries write null or NaN for what a row lacks, and 4.0 for 4.
    own = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in own.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }
    if not isinstance(score := own.pop("score", inherited["score"]), bool):
        raise ValueError("score must be true or false")
    given = check_options(own).keys()
    if score:
        unfit = OPTIONS.keys() - SCORE_OPTIONS
    elif "beam_width" in given:
        unfit = _SAMPLING
    elif given & _SAMPLING:
        unfit = _BEAMS
    else:
        unfit = set()
    if given & CONSTRAINTS:
        unfit = unfit.union(CONSTRAINTS)
    return {k: v for k, v in inherited.items() if k not in unfit} | own | {"score": score}
