"""Settings files, and tensors mapped from a byte range of a file."""

import json
import math
import mmap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpt3dist.checkpoint.lazy import Index, Lazy, extent, temporary
from gpt3dist.checkpoint.versions import HeldFile, hold, missing, note
from gpt3dist.errors import CheckpointError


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


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a tensor's first to its last, both included."""
    if not all(shape):
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def mapped(
    path: Path | HeldFile,
    offset: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
) -> Lazy:
    """Each read maps only its own bytes, so they leave the process when the view is dropped."""
    file = hold(path)

    def read(index: Index) -> Tensor:
        skipped = sum(part.start * stride for part, stride in zip(index, strides, strict=True))
        first, count = offset + skipped * dtype.itemsize, reach(extent(index), strides)
        lead = first % mmap.ALLOCATIONGRANULARITY
        length = lead + count * dtype.itemsize
        require_bytes(file, first - lead + length)
        with file.descriptor() as descriptor:
            pages = mmap.mmap(descriptor, length, access=mmap.ACCESS_COPY, offset=first - lead)
        raw = torch.frombuffer(pages, dtype=torch.uint8)[lead:]
        if lead % dtype.itemsize == 0:
            return raw.view(dtype).as_strided(extent(index), tuple(strides))
        # Old files do not align their tensors, and torch's kernels assume it.
        aligned, kind = temporary(extent(index), dtype), f"u{dtype.itemsize}"
        steps = [stride * dtype.itemsize for stride in strides]
        target = aligned.view(-1).view(torch.uint8).numpy().view(kind).reshape(aligned.shape)
        target[...] = np.ndarray(aligned.shape, kind, raw.numpy(), strides=steps)
        return aligned

    return Lazy(tuple(shape), dtype, read)
