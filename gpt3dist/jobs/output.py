"""A job's output and, beside it, the record that lets it be resumed.

The record is a line of JSON that says what job this is, then a mark for each output line: its
CRC-32 and whether the row failed. Marks reach the disk before their lines do, so every line that
the job wrote has one, and a line without one is somebody else's.
"""

import contextlib
import fcntl
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from gpt3dist.jobs.task import LINE_START, Answer

VERSION = 1
_MAGIC = b'{"gpt3dist_job": '
_FIELDS: dict[str, Any] = {
    "input": str,
    "options": dict,
    "arithmetic": dict,
    "model": str,
    "files": str | None,
}
START_AGAIN = "pass --overwrite to start again, or choose another output"


def _mark(line: bytes, failed: bool) -> bytes:
    return b"%08x%s\n" % (zlib.crc32(line), b"-" if failed else b"+")


_MARK_BYTES = len(_mark(b"", False))


def record_of(output: Path) -> Path:
    return Path(f"{output.resolve()}.job")


class Output:
    """Locked while it is open. Neither file is changed before `begin` or `resume`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a plain file, which a job needs in order to resume")
        self.path, self.record = path, record_of(path)
        self.files = {path.resolve(), self.record}
        self.saved: dict[str, Any] | None = None  # what job the lines already there belong to
        self.rows = self.failed = 0
        self._ends = 0, 0  # of the good part of the output and of the record
        self._unused = not path.exists()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            self._lock()
            if not overwrite:
                self._read()
        except BaseException:
            self.close()
            raise

    def begin(self, job: dict[str, Any]) -> None:
        with self._writing():
            os.ftruncate(self._descriptor, 0)
            self._add_to_record(json.dumps({"gpt3dist_job": VERSION} | job).encode() + b"\n", "wb")
        self._unused = False

    def resume(self) -> None:
        """Drop what was half written."""
        if os.fstat(self._descriptor).st_size != self._ends[0]:
            os.ftruncate(self._descriptor, self._ends[0])
        os.truncate(self.record, self._ends[1])

    def write(self, answers: list[Answer]) -> None:
        with self._writing():
            self._add_to_record(b"".join(_mark(x.line, x.failed) for x in answers), "ab")
            data = memoryview(b"".join(answer.line for answer in answers))
            while data:
                data = data[os.write(self._descriptor, data) :]

    def finish(self) -> None:
        with self._writing():
            os.fsync(self._descriptor)

    def close(self) -> None:
        if self._unused:
            self.path.resolve().unlink(missing_ok=True)
        os.close(self._descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _lock(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._unused = False
            raise ValueError(
                f"another job is writing {self.path}; wait for it, stop it, or choose another "
                "output"
            ) from None

    def _read(self) -> None:
        empty = not os.fstat(self._descriptor).st_size
        if not self.record.exists():
            if empty:
                return
            raise ValueError(
                f"{self.path} exists, and has no {self.record.name} to show that a job wrote it; "
                "pass --overwrite to replace it, or choose another output"
            )
        with self.record.open("rb") as marks, self.path.open("rb") as lines:
            header = marks.readline(1 << 20)
            if empty and _begins(header, _MAGIC):
                return
            self.saved, size = self._parsed(header), 0
            for line in lines:
                mark = marks.read(_MARK_BYTES)
                failed = mark.endswith(b"-\n")
                if mark != _mark(line, failed):
                    torn = not line.endswith(b"\n") and _begins(line, LINE_START)
                    if len(mark) == _MARK_BYTES and (torn or b"\0" in line):  # NULs: a power cut
                        break
                    raise ValueError(
                        f"line {self.rows + 1} of {self.path} is not what the job wrote; undo the "
                        f"change, {START_AGAIN}"
                    )
                self.rows, self.failed, size = self.rows + 1, self.failed + failed, size + len(line)
            self._ends = size, len(header) + self.rows * _MARK_BYTES

    def _parsed(self, header: bytes) -> dict[str, Any]:
        try:
            saved = json.loads(header) if header.startswith(_MAGIC) else {}
        except ValueError:
            saved = {}
        if (version := saved.get("gpt3dist_job", VERSION)) != VERSION:
            raise ValueError(
                f"{self.record} has format {version}, and this gpt3dist reads {VERSION}; "
                f"upgrade gpt3dist, {START_AGAIN}"
            )
        if not all(isinstance(saved.get(name, ...), kind) for name, kind in _FIELDS.items()):
            raise ValueError(f"{self.record} is damaged or is not a job's record; {START_AGAIN}")
        return saved

    def _add_to_record(self, data: bytes, mode: str) -> None:
        with self.record.open(mode) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = f"{error.strerror}; put that right, and run the same command to resume"
            raise OSError(error.errno, advice, error.filename or str(self.path)) from error


def _begins(data: bytes, start: bytes) -> bool:
    """As far as `data` goes."""
    return data[: len(start)] == start[: len(data)]
