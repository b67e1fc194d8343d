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
from typing import Any, BinaryIO, NamedTuple, Self

from gpt3dist.arguments import shown
from gpt3dist.jobs.task import ERROR_END, LINE_START, Answer

VERSION = 1
_MAGIC = b'{"gpt3dist_job": '
_FIELDS: dict[str, Any] = {
    "input": str,
    "options": dict,
    "arithmetic": dict,
    "model": str,
    "files": str | None,
}
_BLOCK_BYTES = 1 << 20  # the most that is read at once, and the longest header
# File names that promise another format than JSON Lines.
_OTHER_FORMATS = {
    *(".json", ".csv", ".tsv", ".xls", ".xlsx", ".ods", ".parquet", ".pq", ".arrow", ".feather"),
    *(".orc", ".avro", ".db", ".sqlite", ".h5", ".hdf5", ".npy", ".npz", ".pt", ".pkl", ".pickle"),
    *(".yaml", ".yml", ".toml", ".xml", ".html", ".pdf", ".docx"),
    *(".gz", ".tgz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".7z", ".tar"),
}
START_AGAIN = "pass --overwrite to start again, or choose another output"


def _mark(crc: int, failed: bool) -> bytes:
    return b"%08x%s\n" % (crc, b"-" if failed else b"+")


_MARK_BYTES = len(_mark(0, False))


def record_of(output: Path) -> Path:
    return Path(f"{output.resolve()}.job")


class Output:
    """Locked while it is open. Neither file is changed before `begin` or `resume`.

    The lock stops only other jobs, so each write first checks that the path still leads to this
    file at the expected size, and `finish` reads the whole file back.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.record = path, record_of(path)
        for file in (path, self.record):
            if file.exists() and not file.is_file():
                raise ValueError(
                    f"{file} is not a plain file, which a job needs in order to resume"
                )
        # A job that is under way keeps whatever name it has.
        if path.suffix.lower() in _OTHER_FORMATS and (overwrite or not self.record.exists()):
            raise ValueError(
                f"a job writes plain JSON Lines, which is not what the name {path.name} says; "
                "choose a name that ends in .jsonl"
            )
        self._absolute = path.absolute()  # the caller may change directory meanwhile
        self.files = {path.resolve(), self.record}
        self.saved: dict[str, Any] | None = None  # what job the lines already there belong to
        self.rows = self.failed = 0
        self._size = 0  # that the output should have now
        self._ends = 0, 0  # of the good part of the output and of the record
        self._crc = 0  # of the good part of the output, and of all that is written after it
        self._marks: int | None = None  # the record's descriptor, once the job writes
        self._unused = not path.exists()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            self._lock()
            self._size = os.fstat(self._descriptor).st_size
            if not overwrite:
                self._read()
        except BaseException:
            self.close()
            raise

    def begin(self, job: dict[str, Any]) -> None:
        with self._writing():
            self._cut_to(0, 0)
            self._add_to_record(json.dumps({"gpt3dist_job": VERSION} | job).encode() + b"\n")
        self._unused = False

    def resume(self) -> None:
        """Drop what was half written."""
        with self._writing():
            self._cut_to(*self._ends)

    def write(self, answers: list[Answer]) -> None:
        lines = b"".join(answer.line for answer in answers)
        with self._writing():
            self._add_to_record(b"".join(_mark(zlib.crc32(x.line), x.failed) for x in answers))
            _write_all(self._descriptor, lines)
        self._size, self._crc = self._size + len(lines), zlib.crc32(lines, self._crc)

    def finish(self) -> None:
        """Returns only if the path holds exactly the job's lines."""
        with self._writing():
            os.fsync(self._descriptor)
            crc = 0
            for offset in range(0, self._size, _BLOCK_BYTES):
                crc = zlib.crc32(os.pread(self._descriptor, _BLOCK_BYTES, offset), crc)
        if interference := self._interference() or (crc != self._crc and "edited"):
            raise self._interrupted(interference)

    def close(self) -> None:
        if self._unused and not self._interference():
            self._absolute.resolve().unlink()
        os.close(self._descriptor)
        if self._marks is not None:
            os.close(self._marks)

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
        if not self.record.exists():
            if not self._size:
                return
            raise ValueError(
                f"{self.path} exists, and has no {self.record.name} to show that a job wrote it; "
                "pass --overwrite to replace it, or choose another output"
            )
        with self.record.open("rb") as marks, open(self._descriptor, "rb", closefd=False) as lines:
            header = marks.readline(_BLOCK_BYTES)
            if not self._size and _begins(header, _MAGIC):
                return
            self.saved, size = self._parsed(header), 0
            while size < self._size:
                line, mark = _read_line(lines, self._crc), marks.read(_MARK_BYTES)
                if line.unfinished and len(mark) == _MARK_BYTES:
                    break
                if mark != _mark(line.crc, line.failed) or not line.size:
                    raise ValueError(
                        f"line {self.rows + 1} of {self.path} is not what the job wrote, according "
                        f"to {self.record.name}; undo the change, {START_AGAIN}"
                    )
                self.rows, self.failed = self.rows + 1, self.failed + line.failed
                size, self._crc = size + line.size, line.file_crc
            self._ends = size, len(header) + self.rows * _MARK_BYTES

    def _parsed(self, header: bytes) -> dict[str, Any]:
        try:
            saved = json.loads(header) if header.startswith(_MAGIC) else {}
        except (ValueError, RecursionError):
            saved = {}
        if (version := saved.get("gpt3dist_job", VERSION)) != VERSION:
            raise ValueError(
                f"{self.record} has format {shown(version)}, and this gpt3dist reads {VERSION}; "
                f"upgrade gpt3dist, {START_AGAIN}"
            )
        if not all(isinstance(saved.get(name, ...), kind) for name, kind in _FIELDS.items()):
            raise ValueError(f"{self.record} is damaged or is not a job's record; {START_AGAIN}")
        return saved

    def _cut_to(self, output_bytes: int, record_bytes: int) -> None:
        if self._size != output_bytes:
            os.ftruncate(self._descriptor, output_bytes)
            self._size = output_bytes
        # Kept open, so that deleting the record costs only the ability to resume.
        self._marks = os.open(self.record, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.ftruncate(self._marks, record_bytes)

    def _add_to_record(self, data: bytes) -> None:
        assert self._marks is not None
        _write_all(self._marks, data)
        os.fsync(self._marks)

    def _interference(self) -> str | None:
        """What something else has done to the output, as far as its inode and size show."""
        try:
            named = self._absolute.stat()
        except (FileNotFoundError, NotADirectoryError):
            return "deleted or moved"
        if not os.path.samestat(named, os.fstat(self._descriptor)):
            return "replaced"
        if named.st_size != self._size:
            return "truncated" if named.st_size < self._size else "added to"
        return None

    def _interrupted(self, interference: str) -> ValueError:
        return ValueError(
            f"{self.path} was {interference} while the job was running, and is not complete; "
            "run the same command again"
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        if interference := self._interference():
            raise self._interrupted(interference)
        try:
            yield
        except OSError as error:
            advice = f"{error.strerror}; put that right, and run the same command to resume"
            raise OSError(error.errno, advice, error.filename or str(self.path)) from error


class _Line(NamedTuple):
    size: int
    crc: int
    file_crc: int  # of the file up to the line's end
    failed: bool  # it is an error row
    unfinished: bool  # a kill cut it short, or a power cut left NULs in it


def _read_line(file: BinaryIO, file_crc: int) -> _Line:
    """In blocks, since a damaged file may have no line ends."""
    size = crc = 0
    start = end = b""
    while not end.endswith(b"\n") and (block := file.readline(_BLOCK_BYTES)):
        written, nul, rest = block.partition(b"\0")
        if nul:  # a hole is a run of them; a file saved as UTF-16 or UTF-32 has up to three
            hole = _begins(rest, bytes(3)) and _begins(start or written, LINE_START)
            return _Line(0, 0, 0, failed=False, unfinished=hole)
        start, end = start or block[: len(LINE_START)], (end + block[-8:])[-8:]
        size, crc, file_crc = size + len(block), zlib.crc32(block, crc), zlib.crc32(block, file_crc)
    unfinished = not end.endswith(b"\n") and _begins(start, LINE_START)
    return _Line(size, crc, file_crc, end.endswith(ERROR_END), unfinished)


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _begins(data: bytes, start: bytes) -> bool:
    """As far as `data` goes."""
    return data[: len(start)] == start[: len(data)]
