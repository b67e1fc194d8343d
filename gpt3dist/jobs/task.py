"""From a row to a request, and from its result to a line of output."""

import json
import re
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt3dist.errors import EngineError, NoRoomError
from gpt3dist.generation.options import CONSTRAINTS, OPTIONS, SCORE_OPTIONS, check_options
from gpt3dist.generation.records import Completion
from gpt3dist.generator import Generator
from gpt3dist.jobs.encoding import to_json
from gpt3dist.jobs.source import MAX_ROW_CHARACTERS, Row

LINE_START = b'{"id": '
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

    def start(self, generator: Generator, rows: list[Row]) -> list[Started]:
        """Rows that have the job's own options go in one call, which is much cheaper."""
        common = {**self.options, "score": self.score}
        started, alike = [], []
        for row in rows:
            head = f'{{"id": {row.line}'
            try:
                fields = self._fields(row)
                prompt, own = fields.pop("prompt", None), fields.pop("options", None)
                taken = [name for name in ("completions", "error") if fields.pop(name, None)]
                if fields:
                    given = fields.pop("id", None)
                    head = _head({"id": row.line if given is None else given} | fields)
                if taken:
                    raise ValueError(f'the field "{taken[0]}" is needed for the output; rename it')
                if not isinstance(prompt, str | list):
                    raise ValueError('the row needs a "prompt": a string, token ids or messages')
                options = _seeded(common if own is None else _overridden(common, own), row)
            except (ValueError, TypeError) as error:
                started.append(Started(row, head, _failed(error)))
                continue
            if options is common:
                alike.append((row, head, prompt))
            else:
                started.append(Started(row, head, *_submit(generator, [prompt], options)))
        futures = _submit(generator, [prompt for *_, prompt in alike], common) if alike else []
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

    def _fields(self, row: Row) -> dict[str, Any]:
        if row.text is None:
            raise ValueError(f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters")
        if not row.text.isascii() and _UNDECODED.search(row.text):
            raise ValueError("the row is not UTF-8 text; save the file as UTF-8")
        if self.format == "text":
            return {"prompt": row.text}
        try:
            fields = json.loads(row.text)
        except json.JSONDecodeError as error:
            raise ValueError(f"the row is not JSON (column {error.colno}: {error.msg})") from None
        except RecursionError:
            raise ValueError("the row is nested too deeply") from None
        if not isinstance(fields, dict):
            raise ValueError('the row must be a JSON object such as {"prompt": "..."}')
        return fields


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


def _head(fields: dict[str, Any]) -> str:
    try:
        return to_json(fields)[:-1]
    except (ValueError, RecursionError):
        raise ValueError("a field holds NaN or an infinity, or is nested too deeply") from None


def _overridden(inherited: dict[str, Any], own: Any) -> dict[str, Any]:
    """The row chooses the kind of request, and inherits only what applies to that kind."""
    if not isinstance(own, dict):
        raise ValueError('"options" must be a JSON object')
    # Table libraries write null for what a row lacks, and 4.0 for 4.
    own = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in own.items()
        if value is not None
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
