"""Matching an output's lines to the input's rows, and running its failed rows again."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Self

from gpt3dist.jobs.output import Line, Output
from gpt3dist.jobs.source import Row, Source

_COPIED_BYTES = 4 << 20  # of kept lines in one write


def input_change(out: Output, source: Source, retry_failed: bool) -> str | None:
    """Rows that have no line yet may differ, and so may failed ones that will run again."""
    assert out.saved is not None
    if out.rows > source.count:
        return f"from a different input, with at least {out.rows:,} rows (now {source.count:,})"
    if out.version == 1:
        return None if source.starts_with(out.saved["input"]) else "from a different input"
    for mark, row in zip(out.marks(), source.rows(), strict=False):
        if mark.checksum != source.checksum(row) and not (mark.failed and retry_failed):
            advice = ", which failed and would run again with --retry-failed" if mark.failed else ""
            return f"from a different input at {row.place}{advice}"
    return None


def resume(out: Output, source: Source) -> None:
    """Drop what was half written, and bring a version 1 record up to date."""
    out.resume()
    if out.saved and out.version == 1:
        header = {name: value for name, value in out.saved.items() if name != "input"}
        pairs = zip(out.marks(), source.rows(), strict=False)
        out.amend(header, (mark._replace(checksum=source.checksum(row)) for mark, row in pairs))


class Retry:
    """Writes a second output, from the first's successful lines and new ones for the rest.

    The first stays whole until `finish`. The second resumes like any output.
    """

    def __init__(self, out: Output, source: Source) -> None:
        assert out.saved is not None
        self._out, self._source = out, source
        try:
            self._next = Output(out.files.retry, overwrite=False)
        except ValueError:  # what an earlier retry left is damaged, and nothing depends on it
            self._next = Output(out.files.retry, overwrite=True)
        if self._next.saved == out.saved and not input_change(self._next, source, False):
            self._next.resume()
        else:
            self._next.begin(out.saved)
        lines = map(Line, itertools.count(), out.lines(), out.marks())
        self._kept = itertools.islice(lines, self._next.rows, None)
        self._position = self._next.rows  # the input index of the next line
        failed = itertools.islice((mark.failed for mark in out.marks()), self._position, None)
        self.remaining = sum(failed) + source.count - max(out.rows, self._position)

    def rows(self) -> Iterator[Row]:
        """Those to run."""
        failed = itertools.chain((x.failed for x in self._out.marks()), itertools.repeat(True))
        start = self._position
        return (
            x for x in itertools.compress(self._source.rows(), failed) if x.input_index >= start
        )

    def write(self, lines: list[Line]) -> None:
        self._write(self._merged(lines))

    def finish(self) -> None:
        self._write(self._kept)
        self._next.finish()
        self._out.finish()  # the kept lines were not edited meanwhile
        self._out.adopt(self._next)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._next.close()

    def _merged(self, lines: list[Line]) -> Iterator[Line]:
        for line in lines:
            yield from itertools.islice(self._kept, line.input_index - self._position)
            next(self._kept, None)  # the failed line, unless the row is new
            self._position = line.input_index + 1
            yield line

    def _write(self, lines: Iterable[Line]) -> None:
        batch, size = [], 0
        for line in lines:
            batch.append(line)
            if (size := size + len(line.data)) > _COPIED_BYTES:
                self._next.write(batch)
                batch, size = [], 0
        self._next.write(batch)
