"""The residual sum and RMSNorm of a few rows, split between the matmuls before and after them.

rms_norm(x) @ W.T is ((x * gain) @ W.T) / rms(x). So the first matmul's epilogue adds the residual,
and leaves x * gain and each column tile's sum of squares. The second divides its result by the
root of their mean. Neither reads more in its loop, and no kernel runs between them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.interface import Norm


class ResidualSum(NamedTuple):
    """The first matmul's kernel argument. Its output is (x @ W.T + bias) * scale + residual."""

    residual: Any  # [rows, width]
    scale: float
    gain: Any  # [width]
    gained: Any  # gets the output times `gain`, in the second matmul's input type
    squares: Any  # fp32 [rows, column tiles]


class RowSquares(NamedTuple):
    """The second matmul's kernel argument."""

    squares: Any
    epsilon: float
    TILES: tl.constexpr
    BLOCK_TILES: tl.constexpr


class HalfNormed(NamedTuple):
    """norm(total), as the first matmul leaves it."""

    total: Tensor  # fp32 [rows, width]
    norm: Norm
    gained: Tensor
    squares: Tensor

    def row_squares(self) -> RowSquares:
        tiles = self.squares.shape[1]
        sizes = map(tl.constexpr, (tiles, triton.next_power_of_2(tiles)))
        return RowSquares(self.squares, float(self.norm.epsilon), *sizes)


@triton.jit
def add_residual(
    x: tl.tensor,  # fp32 [rows, columns]: the tile of column tile `program_id(1)`
    summed: ResidualSum,
    row: tl.tensor,  # [rows, 1]
    column: tl.tensor,  # [1, columns]
    live: tl.tensor,  # the rows that exist
    WIDTH: tl.constexpr,
) -> tl.tensor:
    at, inside = row * WIDTH + column, live & (column < WIDTH)
    x = tl.where(inside, x * summed.scale + tl.load(summed.residual + at, inside, 0.0), 0.0)
    tl.store(summed.gained + at, x * tl.load(summed.gain + column, column < WIDTH, 0.0), inside)
    squares = tl.sum(x * x, 1, keep_dims=True)
    tl.store(summed.squares + row * tl.num_programs(1) + tl.program_id(1), squares, live)
    return x


@triton.jit
def load_squares(rows: RowSquares, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    """[rows, BLOCK_TILES], for `row` and `live` of [rows, 1]."""
    tile = tl.arange(0, rows.BLOCK_TILES)[None, :]
    return tl.load(rows.squares + row * rows.TILES + tile, live & (tile < rows.TILES), 0.0)
