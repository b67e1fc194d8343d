"""Rounding weights that were computed in fp32, such as a merged LoRA, to 16 bits."""

import functools
import zlib

import numpy as np

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.lazy import FLOAT16, FLOAT32, Index, Lazy, Stored
from gpt3dist.ops.weight import BFLOAT16

_DROPPED_BITS = {BFLOAT16: 16, FLOAT16: 13}  # of an fp32 significand
_SAMPLE = 1 << 16  # values that choose between the two roundings
# Evenly spread values lie a quarter of a step from the nearest one on average. For a normally
# distributed update, each 0.001 less means that rounding to nearest takes away 1% of it.
_EVENLY_SPREAD = 0.245


def rounded(name: str, exact: Stored, dtype: np.dtype) -> Stored:
    """`exact` in `dtype`, with the same bits in whatever slices it is read.

    A 16-bit weight plus an update of less than half a step rounds back to that weight, so
    rounding to nearest erases a lightly trained adapter. A matrix whose values cluster around
    representable ones is therefore rounded stochastically, which keeps the update in
    expectation. Representable values stay as they are.
    """
    if not _is_narrowed(exact, dtype):
        return lazy.cast(exact, dtype)
    step, (rows, columns) = 1 << _DROPPED_BITS[dtype], exact.shape

    @functools.cache
    def offsets() -> tuple[np.ndarray, np.ndarray] | None:
        """A row's and a column's offset add up, modulo a step, to pairwise independent noise."""
        if _distances(exact, dtype).mean() >= _EVENLY_SPREAD:
            return None
        random = np.random.RandomState(zlib.crc32(name.encode()))  # this stream is frozen
        noise = random.randint(step, size=rows + columns, dtype=np.int32)
        return noise[:rows], noise[rows:]

    def read(index: Index) -> np.ndarray:
        values = exact[index]
        if (noise := offsets()) is None:
            return lazy.converted(values, dtype)
        by_row, by_column = noise[0][index[0], None], noise[1][index[1]]
        result = lazy.temporary(values.shape, dtype)

        def round_rows(block: slice) -> None:
            words = (by_row[block] + by_column) & (step - 1)
            words += lazy.bits(values[block])
            words &= -step  # noise below one step was added, and the dropped bits are cleared
            result[block] = words.view(FLOAT32)

        lazy.in_blocks(round_rows, *values.shape)
        return result

    return Lazy((rows, columns), dtype, read)


def is_finer_than(exact: Stored, dtype: np.dtype) -> bool:
    """Whether a matrix carries, throughout, an update that is smaller than the steps of `dtype`."""
    if not _is_narrowed(exact, dtype):
        return False
    distances = _distances(exact, dtype)
    return bool(distances.mean() < _EVENLY_SPREAD and np.median(distances) > 0)


def _is_narrowed(exact: Stored, dtype: np.dtype) -> bool:
    return dtype in _DROPPED_BITS and exact.dtype == FLOAT32 and len(exact.shape) == 2


def _distances(exact: Stored, dtype: np.dtype) -> np.ndarray:
    """From each value of the first rows to the nearest representable one, in steps."""
    step = 1 << _DROPPED_BITS[dtype]
    remainders = lazy.bits(exact[lazy.row_blocks(exact, _SAMPLE)[0]]) & (step - 1)
    return np.minimum(remainders, step - remainders) / step
