"""Settings files, and tensors that are mapped from, or written to, a byte range of a file."""

import json
import math
import mmap
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from gpt3dist.checkpoint.lazy import Index, Lazy, Stored, bits, extent, row_blocks, temporary
from gpt3dist.checkpoint.versions import HeldFile, hold, missing, note
from gpt3dist.errors import CheckpointError

_WRITERS = 3  # threads, so that reading, rearranging and writing overlap


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    require_bytes(path, 0)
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


def require_bytes(path: Path | HeldFile, needed: int) -> None:
    if isinstance(path, Path) and not path.is_file():
        raise missing(path)
    if (size := path.stat().st_size if isinstance(path, Path) else path.size) < needed:
        raise CheckpointError(
            f"{path} is truncated: it has {size:,} bytes and needs {needed:,}; "
            "copy or download it again"
        )


def damaged(path: Path | HeldFile, cause: object) -> CheckpointError:
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return CheckpointError(f"{path} is only a Git LFS pointer; run `git lfs pull`")
    return CheckpointError(f"{path} is truncated or damaged ({cause}); copy or download it again")


def inside(index: Path, name: str) -> Path:
    """The file that an index names, which must lie beside it."""
    if Path(name).name != name:
        raise CheckpointError(f"{index} names {name}, which is outside its folder")
    return index.with_name(name)


def listed(names: Iterable[str], most: int = 6) -> str:
    names = list(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's first to its last, both included."""
    if not all(shape):
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def mapped(
    path: Path | HeldFile,
    offset: int,
    dtype: np.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
) -> Lazy:
    """The tensor at byte `offset` of a file. `strides` count elements.

    Each read maps only its own bytes, copy-on-write, so they leave the process when the view is
    dropped, and nothing can write to the file through it.
    """
    file = hold(path)
    # A dimension of size 1 may have any stride, even one that overflows as a count of bytes.
    steps = [min(stride, file.size) * dtype.itemsize for stride in strides]

    def read(index: Index) -> np.ndarray:
        skipped = sum(part.start * stride for part, stride in zip(index, strides, strict=True))
        first, count = offset + skipped * dtype.itemsize, spanned(extent(index), strides)
        lead = first % mmap.ALLOCATIONGRANULARITY
        length = lead + count * dtype.itemsize
        require_bytes(file, first - lead + length)
        with file.descriptor() as descriptor:
            pages = mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=first - lead)
        view = np.ndarray(extent(index), dtype, pages, lead, steps)
        if lead % dtype.itemsize == 0:
            return view
        aligned = temporary(view.shape, dtype)  # old files do not align tensors; kernels need it
        bits(aligned)[...] = bits(view)
        return aligned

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
