"""A checkpoint's files: one version of each, though a trainer may be replacing them.

Weights are read lazily, long after their header. So a weight file is opened once and read through
that descriptor: renaming another file over it, or deleting it, changes nothing. Writing into the
file itself cannot be survived, and is detected by its size and modification time.
"""

import contextlib
import contextvars
import hashlib
import json
import mmap
import os
import resource
import weakref
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpt3dist.checkpoint.lazy import Index, Lazy, Stored, bits, extent, row_blocks
from gpt3dist.errors import CheckpointError

_WRITERS = 3  # threads, so that reading, rearranging and writing overlap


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


def require_file(path: Path) -> None:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; copy or download the checkpoint again")


class HeldFile:
    """A file as it was when `hold` first saw it. It prints as its path."""

    def __init__(self, path: Path) -> None:
        require_file(path)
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

    def read(self, count: int, offset: int = 0) -> bytes:
        """Up to `count` bytes. It moves no file position, so threads and forks can share it."""
        with self.descriptor() as descriptor:
            return os.pread(descriptor, min(count, self.size), offset)

    def require_bytes(self, needed: int) -> None:
        if self.size < needed:
            raise CheckpointError(
                f"{self} is truncated: it has {self.size:,} bytes and needs {needed:,}; "
                "copy or download it again"
            )

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        """Blames the file for an error in the block: a parser of damaged bytes can raise any."""
        try:
            yield
        except (CheckpointError, OSError, MemoryError):
            raise
        except Exception as error:
            if self.read(23) == b"version https://git-lfs":
                raise CheckpointError(
                    f"{self} is only a Git LFS pointer; run `git lfs pull`"
                ) from None
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise CheckpointError(
                f"{self} is truncated or damaged ({cause}); copy or download it again"
            ) from error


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


def hold(path: Path) -> HeldFile:
    """Within `one_version`, a path always gives the same object. Keep it for any later read."""
    files = _opening.get()
    return files.hold(path) if files else HeldFile(path)


def note(path: Path) -> None:
    """Records the version of a small file that is about to be read whole."""
    if files := _opening.get():
        files.note(path)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    require_file(path)
    note(path)
    try:
        content = json.loads(path.read_bytes())
    except RecursionError:
        raise CheckpointError(f"{path} is nested too deeply to be a settings file") from None
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def inside(index: Path, name: str) -> Path:
    """The file that an index names, which must lie beside it."""
    if Path(name).name != name:
        raise CheckpointError(f"{index} names {name}, which is outside its folder")
    return index.with_name(name)


def listed(names: Iterable[str], most: int = 6) -> str:
    """The first few names, for an error message."""
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's first to its last, both included."""
    if not all(shape):
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def mapped(
    file: HeldFile, offset: int, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Lazy:
    """The tensor at byte `offset` of a file. `strides` count elements.

    Each read maps only its own bytes, copy-on-write, so they leave the process when the view is
    dropped, and nothing can write to the file through it.
    """
    # A dimension of size 1 may have any stride, even one that overflows as a count of bytes.
    steps = [min(stride, file.size) * dtype.itemsize for stride in strides]

    def read(index: Index) -> np.ndarray:
        skipped = sum(part.start * stride for part, stride in zip(index, strides, strict=True))
        first, count = offset + skipped * dtype.itemsize, spanned(extent(index), strides)
        lead = first % mmap.ALLOCATIONGRANULARITY
        length = lead + count * dtype.itemsize
        file.require_bytes(first - lead + length)
        with file.descriptor() as descriptor:
            pages = mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=first - lead)
        view = np.ndarray(extent(index), dtype, pages, lead, steps)
        # Old files do not align their tensors. NumPy and the native back end do not mind, but the
        # job fingerprint hashes such a tensor row by row however it is stored.
        return view if view.flags.aligned or steps[-1:] == [dtype.itemsize] else view.copy()

    return Lazy(tuple(shape), dtype, read)


def fill(path: Path, places: Iterable[tuple[int, Stored]]) -> None:
    """Writes each tensor at its byte offset in an existing file, a few megabytes at a time."""

    def write(place: tuple[int, Stored]) -> None:
        offset, tensor = place
        with path.open("r+b") as file:
            file.seek(offset)
            for index in row_blocks(tensor):
                file.write(np.ascontiguousarray(bits(tensor[index])).data)

    with ThreadPoolExecutor(_WRITERS) as writers:
        list(writers.map(write, places))
