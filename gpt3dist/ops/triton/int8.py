"""Quantizing activations for W8A8, with the torch back end's scales and rounding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.triton.gpu import Gpu
from gpt3dist.ops.triton.language import wait_for_inputs

_BLOCK = 2048


@triton.jit
def quantize_groups(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """fp32 [groups, group size] as whole numbers up to 127, and their [groups, 1] scales."""
    size = tl.where(x == x, tl.abs(x), float("inf"))  # a NaN must spoil the result
    scale = tl.div_rn(tl.max(size, 1, keep_dims=True), 127.0)
    x = tl.div_rn(x, tl.maximum(scale, 1e-30))
    return (x + 12582912.0) - 12582912.0, scale  # 1.5 * 2^23 rounds to nearest, ties to even


@triton.jit(do_not_specialize=["count"])
def quantize_kernel(
    x: tl.tensor,  # [rows, WIDTH]
    values: tl.tensor,  # [rows, GROUPS, SIZE]
    scales: tl.tensor,  # [rows, GROUPS]
    count: tl.tensor,  # rows * GROUPS
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    lane = tl.arange(0, BLOCK_SIZE)[None, :]
    column = group % GROUPS * SIZE + lane
    live = (group < count) & (lane < SIZE)
    wait_for_inputs()
    y = tl.load(x + group // GROUPS * WIDTH + column, live & (column < WIDTH), 0.0)
    y, scale = quantize_groups(y.to(tl.float32))
    tl.store(values + group * SIZE + lane, y.to(tl.int8), live)
    tl.store(scales + group, scale, group < count)


def quantize(x: Tensor, size: int, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """The twin of `quantize_groups` of the torch back end, for groups of `size` inputs."""
    rows, width = x.shape
    groups, block_size = triton.cdiv(width, size), triton.next_power_of_2(size)
    block_groups = max(1, _BLOCK // block_size)
    values = x.new_empty(rows, groups, size, dtype=torch.int8)
    scales = x.new_empty(rows, groups, dtype=torch.float32)
    quantize_kernel[(triton.cdiv(rows * groups, block_groups),)](
        *(x, values, scales, rows * groups, width, groups, size, block_groups, block_size),
        launch_pdl=gpu.overlap,
    )
    return values, scales
