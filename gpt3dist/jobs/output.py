"""A job's output and, beside it, the record that lets it be resumed.

The record is a line of JSON that says what job this is, then a mark for each output line: its
CRC-32, whether the row failed, and the checksum of its input row. Marks reach the disk before their
lines do, so every line that the job wrote has one, and a line without one is somebody else's.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from gpt3dist.arguments import shown
from gpt3dist.jobs.task import ERROR_ENDS, LINE_START

VERSION = 2
_MAGIC = b'{"gpt3dist_job": '
_FIELDS: dict[str, Any] = {
    "options": dict,
    "arithmetic": dict,
    "model": str,
    "files": str | None,
}
_BLOCK_BYTES = 1 << 20  # the most that is read at once, and the longest header
# File names that promise a format which no job writes.
_OTHER_FORMATS = {
    *(".json", ".xls", ".xlsx", ".ods", ".pq", ".arrow", ".feather"),
    *(".orc", ".avro", ".db", ".sqlite", ".h5", ".hdf5", ".npy", ".npz", ".pt", ".pkl", ".pickle"),
    *(".yaml", ".yml", ".toml", ".xml", ".html", ".pdf", ".docx"),
    *(".gz", ".tgz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".7z", ".tar"),
}
START_AGAIN = "pass --overwrite to start again, or choose another output"


# By the record's version. Version 1 has the whole input's SHA-256 in its header instead.
_MARKS = {
    1: re.compile(rb"([0-9a-f]{8})([+-])()\n"),
    2: re.compile(rb"([0-9a-f]{8})([+-])([0-9a-f]{8})\n"),
}
_MARK_BYTES = {1: 10, 2: 18}


class Mark(NamedTuple):
    crc: int  # of the output line
    failed: bool
    checksum: int  # of the input row

    def encode(self) -> bytes:
        return b"%08x%s%08x\n" % (self.crc, b"-" if self.failed else b"+", self.checksum)


class Line(NamedTuple):
    input_index: int
    data: bytes
    mark: Mark


class JobFiles(NamedTuple):
    """The names of all that a job keeps beside its output."""

    output: Path
    record: Path
    rows: Path  # a table's JSON Lines, from which it is written
    retry: Path  # the next version of the lines, while failed rows run again
    retry_record: Path
    committed: Path  # `retry_record`, from when the retry is complete until it is in place
    scratch: Path  # a record that is being rewritten
    partial: Path  # a table that is being written

    @classmethod
    def of(cls, output: Path) -> Self:
        endings = "", ".rows", ".retry", ".retry.job", ".next", ".tmp", ".partial"
        return cls(output.resolve(), *(Path(f"{output.resolve()}.job{x}") for x in endings))


def replace_file(new: Path, old: Path) -> None:
    """Atomically, and only once `new` is on the disk. It takes the permissions of `old`."""
    with new.open("rb") as file:
        os.fsync(file.fileno())
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(old, new)
    os.replace(new, old)


class Output:
    """Locked while it is open. Neither file is changed before `begin` or `resume`.

    The lock stops only other jobs, so each write first checks that the path still leads to this
    file at the expected size, and `finish` reads the whole file back.
    """

    def __init__(self, path: Path, overwrite: bool, files: JobFiles | None = None) -> None:
        """`files` are given where `path` holds the lines of a table."""
        self.files = files or JobFiles.of(path)
        self.path, self.record = path, self.files.record
        for file in (path, self.record):
            if file.exists() and not file.is_file():
                raise ValueError(
                    f"{file} is not a plain file, which a job needs in order to resume"
                )
        # A job that is under way keeps whatever name it has.
        if path.suffix.lower() in _OTHER_FORMATS and (overwrite or not self.record.exists()):
            raise ValueError(
                f"a job does not write the format that the name {path.name} says; choose a name "
                "that ends in .jsonl, .csv, .tsv or .parquet"
            )
        self._absolute = path.absolute()  # the caller may change directory meanwhile
        self.saved: dict[str, Any] | None = None  # what job the lines already there belong to
        self.version = VERSION  # of the record
        self.rows = self.failed = 0  # lines so far
        self._size = 0  # that the output should have now
        self._ends = 0, 0  # of the good part of the output and of the record
        self._crc = 0  # of the good part of the output, and of all that is written after it
        self._marks: int | None = None  # the record's descriptor, once the job writes
        self._unused = not path.exists()
        self._descriptor = _open_appending(path)
        try:
            self._lock()
            if self.files.committed.exists():  # a kill interrupted `adopt`
                self._move_retry_into_place()
                old, self._descriptor = self._descriptor, _open_appending(path)
                os.close(old)
                self._lock()
            self._size = os.fstat(self._descriptor).st_size
            if not overwrite:
                self._read()
        except BaseException:
            self.close()
            raise

    def begin(self, job: dict[str, Any]) -> None:
        self.saved = {"gpt3dist_job": VERSION} | job
        with self._writing():
            self._cut_to(0, 0)
            self._add_to_record(json.dumps(self.saved).encode() + b"\n")
        self._unused, self.rows, self.failed, self._crc = False, 0, 0, 0

    def resume(self) -> None:
        """Drop what was half written."""
        with self._writing():
            self._cut_to(*self._ends)

    def write(self, lines: list[Line]) -> None:
        data = b"".join(line.data for line in lines)
        with self._writing():
            self._add_to_record(b"".join(line.mark.encode() for line in lines))
            _write_all(self._descriptor, data)
        self._size, self._crc = self._size + len(data), zlib.crc32(data, self._crc)
        self.rows += len(lines)
        self.failed += sum(line.mark.failed for line in lines)

    def marks(self) -> Iterator[Mark]:
        """Of the lines that are there when the first is asked for."""
        if not (count := self.rows):
            return
        with self.record.open("rb") as record:
            record.readline(_BLOCK_BYTES)
            for _ in range(count):
                if not (mark := self._decoded(record.read(_MARK_BYTES[self.version]))):
                    raise self._interrupted("edited")
                yield mark

    def lines(self) -> Iterator[bytes]:
        with self._absolute.open("rb") as file:
            yield from file

    def amend(self, header: dict[str, Any], marks: Iterable[Mark]) -> None:
        """Replace the record atomically with one of the present version. Call `resume` first."""
        header = header | {"gpt3dist_job": VERSION}
        with self._writing():
            with self.files.scratch.open("wb") as file:
                file.write(json.dumps(header).encode() + b"\n")
                file.writelines(mark.encode() for mark in marks)
            replace_file(self.files.scratch, self.record)
            old, self._marks = self._marks, _open_appending(self.record)
        assert old is not None
        os.close(old)
        self.saved, self.version = header, VERSION

    def adopt(self, retry: "Output") -> None:
        """Replace the lines and the record with those of a finished retry.

        Two files cannot be renamed at once. The first rename commits, and whoever opens the output
        next completes the rest.
        """
        with self._writing():
            os.replace(retry.record, self.files.committed)
            self._move_retry_into_place()
        self._descriptor, retry._descriptor = retry._descriptor, self._descriptor
        self._marks, retry._marks = retry._marks, self._marks
        self.rows, self.failed = retry.rows, retry.failed
        self._size, self._crc = retry._size, retry._crc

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

    def _move_retry_into_place(self) -> None:
        if self.files.retry.exists():
            replace_file(self.files.retry, self._absolute.resolve())
        replace_file(self.files.committed, self.record)

    def _decoded(self, mark: bytes) -> Mark | None:
        if not (match := _MARKS[self.version].fullmatch(mark)):
            return None
        return Mark(int(match[1], 16), match[2] == b"-", int(match[3] or b"0", 16))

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
            self.version = self.saved["gpt3dist_job"]
            mark_bytes = _MARK_BYTES[self.version]
            while size < self._size:
                line, data = _read_line(lines, self._crc), marks.read(mark_bytes)
                if line.unfinished and len(data) == mark_bytes:
                    break
                mark = self._decoded(data)
                if not (mark and line.size) or mark[:2] != (line.crc, line.failed):
                    raise ValueError(
                        f"line {self.rows + 1} of {self.path} is not what the job wrote, according "
                        f"to {self.record.name}; undo the change, {START_AGAIN}"
                    )
                self.rows, self.failed = self.rows + 1, self.failed + line.failed
                size, self._crc = size + line.size, line.file_crc
            self._ends = size, len(header) + self.rows * mark_bytes

    def _parsed(self, header: bytes) -> dict[str, Any]:
        try:
            saved = json.loads(header) if header.startswith(_MAGIC) else {}
        except (ValueError, RecursionError):
            saved = {}
        if (version := saved.get("gpt3dist_job", VERSION)) not in [*_MARKS]:
            raise ValueError(
                f"{self.record} has format {shown(version)}, and this gpt3dist reads {VERSION}; "
                f"upgrade gpt3dist, {START_AGAIN}"
            )
        fields = _FIELDS | ({"input": str} if version == 1 else {})
        if not all(isinstance(saved.get(name, ...), kind) for name, kind in fields.items()):
            raise ValueError(f"{self.record} is damaged or is not a job's record; {START_AGAIN}")
        return saved

    def _cut_to(self, output_bytes: int, record_bytes: int) -> None:
        if self._size != output_bytes:
            os.ftruncate(self._descriptor, output_bytes)
            self._size = output_bytes
        # Kept open, so that deleting the record costs only the ability to resume.
        self._marks = _open_appending(self.record)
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


class _CheckedLine(NamedTuple):
    size: int
    crc: int
    file_crc: int  # of the file up to the line's end
    failed: bool  # it is an error row
    unfinished: bool  # a kill cut it short, or a power cut left NULs in it


def _read_line(file: BinaryIO, file_crc: int) -> _CheckedLine:
    """In blocks, since a damaged file may have no line ends."""
    size = crc = 0
    start = end = b""
    while not end.endswith(b"\n") and (block := file.readline(_BLOCK_BYTES)):
        written, nul, rest = block.partition(b"\0")
        if nul:  # a hole is a run of them; a file saved as UTF-16 or UTF-32 has up to three
            hole = _begins(rest, bytes(3)) and _begins(start or written, LINE_START)
            return _CheckedLine(0, 0, 0, failed=False, unfinished=hole)
        start, end = start or block[: len(LINE_START)], (end + block[-8:])[-8:]
        size, crc, file_crc = size + len(block), zlib.crc32(block, crc), zlib.crc32(block, file_crc)
    unfinished = not end.endswith(b"\n") and _begins(start, LINE_START)
    return _CheckedLine(size, crc, file_crc, end.endswith(ERROR_ENDS), unfinished)


def _open_appending(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def _begins(data: bytes, start: bytes) -> bool:
    """As far as `data` goes."""
    return data[: len(start)] == start[: len(data)]
