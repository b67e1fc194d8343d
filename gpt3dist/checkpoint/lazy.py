"""Tensors that are read only where they are indexed, and ways to rearrange them."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from gpt3dist.ops.native.memory import allocate

Index: TypeAlias = tuple[slice, ...]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHORTEST_RUN = 8  # rows; shorter runs are cheaper to pick out of one read than to read singly


@dataclass(frozen=True, eq=False)
class Lazy:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[Index], Tensor]  # gets one non-empty slice a dimension, with both bounds

    def __getitem__(self, index: Index, /) -> Tensor:
        index += (slice(None),) * (len(self.shape) - len(index))
        spans = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
        if not all(spans):
            return torch.empty([len(span) for span in spans], dtype=self.dtype)
        return self.read(tuple(slice(span.start, span.stop) for span in spans))


Stored: TypeAlias = Lazy | Tensor


def whole(source: Stored) -> Tensor:
    return source[(slice(None),) * len(source.shape)]


def extent(index: Index) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in index)


def constant(shape: Sequence[int], dtype: torch.dtype, value: float) -> Lazy:
    return Lazy(tuple(shape), dtype, lambda index: torch.full(extent(index), value, dtype=dtype))


def temporary(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Large tensors from torch's allocator leave holes in the heap that are never given back."""
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 20:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return torch.from_numpy(allocate(size)).view(dtype).view(tuple(shape))


def elementwise(source: Stored, change: Callable[[Tensor], Tensor], dtype: torch.dtype) -> Lazy:
    return Lazy(tuple(source.shape), dtype, lambda index: change(source[index]).to(dtype))


def cast(source: Stored, dtype: torch.dtype) -> Stored:
    return source if source.dtype == dtype else elementwise(source, lambda part: part, dtype)


def transposed(source: Stored) -> Lazy:
    return Lazy(tuple(source.shape[::-1]), source.dtype, lambda index: source[index[::-1]].T)


def narrow(source: Stored, start: int, stop: int, dim: int = 0) -> Stored:
    if stop - start == source.shape[dim]:
        return source

    def read(index: Index) -> Tensor:
        moved = slice(index[dim].start + start, index[dim].stop + start)
        return source[(*index[:dim], moved, *index[dim + 1 :])]

    return Lazy((*source.shape[:dim], stop - start, *source.shape[dim + 1 :]), source.dtype, read)


def split(source: Stored, sizes: Sequence[int], dim: int = 0) -> list[Stored]:
    bounds = itertools.accumulate(sizes, initial=0)
    return [narrow(source, start, stop, dim) for start, stop in itertools.pairwise(bounds)]


def tiled(shape: Sequence[int], tiles: Sequence[tuple[Sequence[int], Stored]]) -> Lazy:
    """The tensor that `tiles`, each a corner and its content, cover exactly once."""
    dtype = functools.reduce(torch.promote_types, {tile.dtype for _, tile in tiles})

    def pieces(index: Index) -> Iterator[tuple[Index, Tensor]]:
        origin = [part.start for part in index]
        for corner, tile in tiles:
            shared = tuple(
                slice(max(part.start, first), min(part.stop, first + size))
                for part, first, size in zip(index, corner, tile.shape, strict=True)
            )
            if min(extent(shared)) > 0:
                yield _relative(shared, origin), tile[_relative(shared, corner)].to(dtype)

    return Lazy(tuple(shape), dtype, lambda index: _assemble(extent(index), pieces(index)))


def join(parts: Sequence[Stored], dim: int = 0) -> Stored:
    if len(parts) == 1:
        return parts[0]
    shape, tiles = list(parts[0].shape), []
    shape[dim] = 0
    for part in parts:
        tiles.append(([shape[dim] * (axis == dim) for axis in range(len(shape))], part))
        shape[dim] += part.shape[dim]
    return tiled(shape, tiles)


def take_rows(source: Stored, rows: np.ndarray) -> Lazy:
    """Row i of the result is row `rows[i]` of `source`."""

    def read(index: Index) -> Tensor:
        wanted, rest = rows[index[0]], index[1:]
        breaks = np.flatnonzero(np.diff(wanted) != 1) + 1
        if len(breaks) * _SHORTEST_RUN > len(wanted):
            first = int(wanted.min())
            block = source[(slice(first, int(wanted.max()) + 1), *rest)]
            return block.index_select(0, torch.from_numpy(wanted - first))
        runs = itertools.pairwise([0, *breaks.tolist(), len(wanted)])
        pieces = (
            ((slice(a, b),), source[(slice(int(wanted[a]), int(wanted[a]) + b - a), *rest)])
            for a, b in runs
        )
        return _assemble(extent(index), pieces)

    return Lazy((len(rows), *source.shape[1:]), source.dtype, read)


def row_blocks(source: Stored, elements: int = 1 << 22) -> list[Index]:
    """Indices that cover `source` in order, each of about `elements` values."""
    rest = tuple(slice(0, size) for size in source.shape[1:])
    rows, step = source.shape[0], max(1, elements // int(np.prod(extent(rest))))
    return [(slice(first, min(first + step, rows)), *rest) for first in range(0, rows, step)]


def equal(first: Stored, second: Stored) -> bool:
    """Whether every value is the same. It stops reading at the first block that differs."""
    if first is second:
        return True
    if tuple(first.shape) != tuple(second.shape):
        return False
    if first.dtype != second.dtype:
        first, second = cast(first, torch.float32), cast(second, torch.float32)
    blocks = row_blocks(first, 1 << 20)
    return all(np.array_equal(bits(first[block]), bits(second[block])) for block in blocks)


def bits(tensor: Tensor) -> np.ndarray:
    """As integers of the same size, since NumPy has no bfloat16. On the CPU it is a view."""
    return tensor.detach().cpu().view(_INTEGERS[tensor.itemsize]).numpy()


def _assemble(shape: tuple[int, ...], pieces: Iterator[tuple[Index, Tensor]]) -> Tensor:
    """A lone piece stays a view. NumPy copies others: torch would wake its threads for each."""
    place, first = next(pieces)
    if first.shape == shape:
        return first
    by_columns = first.ndim == 2 and first.stride(0) < first.stride(1)
    result = temporary(shape[::-1] if by_columns else shape, first.dtype)
    result = result.T if by_columns else result
    target = bits(result)
    for index, piece in itertools.chain([(place, first)], pieces):
        target[index] = bits(piece)
    return result


def _relative(index: Index, corner: Sequence[int]) -> Index:
    return tuple(
        slice(part.start - first, part.stop - first)
        for part, first in zip(index, corner, strict=True)
    )
