"""One version of each file of a checkpoint, though a trainer may be replacing them.

Weights are read lazily, long after their header. So a weight file is opened once and read through
that descriptor: renaming another file over it, or deleting it, changes nothing. Writing into the
file itself cannot be survived, and is detected by its size and modification time.
"""

import contextlib
import contextvars
import hashlib
import io
import os
import resource
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from gpt3dist.errors import CheckpointError


class _Stamp(NamedTuple):
    """No change time, which moves when a file is unlinked; no device, which differs by host."""

    inode: int
    size: int
    modified: int


def _stamp(file: int | Path) -> _Stamp | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _changed(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} changed while the checkpoint was in use; open it again once it is fully written"
    )


def missing(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is missing; copy or download the checkpoint again")


class HeldFile:
    """A file as it was when `hold` first saw it. It prints as its path."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise missing(path)
        self.path = path
        descriptor = os.open(path, os.O_RDONLY)
        self.stamp = _stamp(descriptor)
        self.size = self.stamp.size if self.stamp else 0
        # A torch_dist folder can have more files than a process may open. Past a quarter of that
        # limit a file is reopened by name for each read, and its replacement is an error.
        self._descriptor: int | None = None
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if limit == resource.RLIM_INFINITY or descriptor < limit // 4:
            self._descriptor = descriptor
            weakref.finalize(self, os.close, descriptor)
        else:
            os.close(descriptor)

    def __str__(self) -> str:
        return str(self.path)

    def check(self) -> None:
        if _stamp(self.path if self._descriptor is None else self._descriptor) != self.stamp:
            raise _changed(self.path)

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        """For `mmap` and `pread`. Its position is shared between threads, and must not be used."""
        self.check()
        if self._descriptor is not None:
            yield self._descriptor
            return
        with self.path.open("rb", buffering=0) as file:
            if _stamp(file.fileno()) != self.stamp:
                raise _changed(self.path)
            yield file.fileno()

    @contextlib.contextmanager
    def open(self, mode: str = "rb") -> Iterator[IO[bytes]]:
        """Like `Path.open("rb")`: a stream with a position of its own."""
        with self.descriptor() as descriptor:
            yield io.BufferedReader(_Stream(descriptor, self.size))


class _Stream(io.RawIOBase):
    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size, self._position = descriptor, size, 0

    def fileno(self) -> int:
        return self._descriptor

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [buffer], self._position)
        self._position += count
        return count


class Files:
    """The files that one checkpoint was read from."""

    def __init__(self) -> None:
        self._held: dict[Path, HeldFile] = {}
        self._stamps: dict[Path, _Stamp | None] = {}  # of those, and of the settings files

    def hold(self, path: Path) -> HeldFile:
        if path not in self._held:
            self._held[path] = HeldFile(path)
            self._stamps.setdefault(path, self._held[path].stamp)
        return self._held[path]

    def note(self, path: Path) -> None:
        self._stamps.setdefault(path, _stamp(path))

    @property
    def version(self) -> str:
        """Equal in two processes if they opened the very same files. Copies differ."""
        return hashlib.sha256(repr(list(self._stamps.values())).encode()).hexdigest()

    def check(self) -> None:
        """Raises if weights that were read may have been overwritten. Call it after reading."""
        for file in self._held.values():
            file.check()

    def replaced(self) -> list[Path]:
        """The paths that no longer lead to the files that were opened."""
        return [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]


_opening: contextvars.ContextVar[Files | None] = contextvars.ContextVar("opening", default=None)


@contextlib.contextmanager
def one_version() -> Iterator[Files]:
    """Collects the files that the block reads, which must all still be in place at its end."""
    files = Files()
    token = _opening.set(files)
    try:
        yield files
    finally:
        _opening.reset(token)
    for path in files.replaced():
        raise _changed(path)


def hold(file: Path | HeldFile) -> HeldFile:
    """Within `one_version`, a path always gives the same object. Keep it for any later read."""
    if isinstance(file, HeldFile):
        return file
    files = _opening.get()
    return files.hold(file) if files else HeldFile(file)


def note(path: Path) -> None:
    """Records the version of a small file that is about to be read whole."""
    if files := _opening.get():
        files.note(path)
