"""The residual sum fused with LayerNorm or RMSNorm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.interface import Norm

_BLOCK = 2048  # elements a program: narrow rows go several at a time


@triton.jit
def moments(
    x: tl.tensor, inside: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr, RMS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The centre and 1 / spread of each row of x, which is zero where `inside` is false."""
    centre = 0.0 if RMS else tl.sum(x, 1, keep_dims=True) / WIDTH
    centred = tl.where(inside, x - centre, 0.0)
    return centre, tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + epsilon)


@triton.jit
def affine(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    x *= tl.load(gain + column, inside, 0.0)
    if shift is not None:
        x += tl.load(shift + column, inside, 0.0)
    return x


@triton.jit(do_not_specialize=["rows"])
def add_norm_kernel(
    update: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    RMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.arange(0, BLOCK_WIDTH)[None, :]
    inside = column < WIDTH
    at, live = row * WIDTH + column, (row < rows) & inside
    x = tl.load(update + at, live, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + column, inside, 0.0)
    if residual is not None:
        x += tl.load(residual + at, live, 0.0).to(tl.float32)
    tl.store(total + at, x, live)
    if gain is not None:
        centre, scale = moments(x, inside, epsilon, WIDTH, RMS)
        tl.store(normed + at, affine((x - centre) * scale, gain, shift, column, inside), live)


def add_norm(
    update: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: Norm | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The normed sum in `dtype`, ready for a product, and the sum itself in fp32."""
    rows, width = update.shape
    total = torch.empty_like(update, dtype=torch.float32)
    normed = total if norm is None else torch.empty_like(update, dtype=dtype)
    gain, shift, epsilon, rms = norm or (None, None, 0.0, False)
    block_width = triton.next_power_of_2(width)
    block_rows = max(1, _BLOCK // block_width)
    if rows:
        add_norm_kernel[(triton.cdiv(rows, block_rows),)](
            *(update, bias, residual, total, normed, gain, shift, float(epsilon), rows),
            RMS=rms,
            WIDTH=width,
            BLOCK_ROWS=block_rows,
            BLOCK_WIDTH=block_width,
            num_warps=min(16, block_rows * block_width // 512),
        )
    return normed, total
