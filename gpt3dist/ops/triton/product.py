"""Matrix products: a fused kernel for few rows and for W8A8, and cuBLAS for the rest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.interface import Activation
from gpt3dist.ops.reference.int8 import Int8Matrix
from gpt3dist.ops.triton.activation import bias_activation, epilogue, output_width
from gpt3dist.ops.triton.language import dot

# Float products of up to this many rows use the kernel. It is one tensor-core tile, and not yet
# a measurement: tools/gpu_check.py prints the value that suits a card.
SMALL_BATCH_ROWS = 16

_STAGED_BYTES = 88 * 1024  # of tiles in flight; a block has 99 KiB on any card since Ampere
_PROGRAMS = 256  # two for each multiprocessor of an H100
_QUANTIZE_BLOCK = 2048


@triton.jit(do_not_specialize=["count"])
def quantize_kernel(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK_RUNS: tl.constexpr,
    BLOCK_RUN: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64) * BLOCK_RUNS + tl.arange(0, BLOCK_RUNS)[:, None]
    lane = tl.arange(0, BLOCK_RUN)[None, :]
    column = run % RUNS * RUN + lane
    live = (run < count) & (lane < RUN)
    y = tl.load(x + run // RUNS * WIDTH + column, live & (column < WIDTH), 0.0).to(tl.float32)
    size = tl.where(y == y, tl.abs(y), float("inf"))  # a NaN must spoil the product
    scale = tl.div_rn(tl.max(size, 1, keep_dims=True), 127.0)
    y = tl.div_rn(y, tl.maximum(scale, 1e-30))
    y = (y + 12582912.0) - 12582912.0  # 1.5 * 2^23: rounds to the nearest integer, ties to even
    tl.store(values + run * RUN + lane, y.to(tl.int8), live)
    tl.store(scales + run, scale, run < count)


@triton.jit
def _accumulate(
    total: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    offset: tl.tensor,
    inside: tl.tensor,
    wanted: tl.tensor,
) -> tl.tensor:
    w = tl.load(weights, inside & wanted, 0.0, eviction_policy="evict_first")
    if scales is None:
        total = dot(x, w, total)
    else:
        scale = x_scale * tl.load(scales + offset, wanted, 0.0)
        total += tl.dot(x, w, out_dtype=tl.int32).to(tl.float32) * scale
    return total


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    x: tl.tensor,  # [rows, DEPTH]
    x_scales: tl.tensor,  # [rows, STEPS], for int8
    weight: tl.tensor,  # [OUTPUTS, DEPTH]
    scales: tl.tensor,  # [STEPS, OUTPUTS], for int8
    bias: tl.tensor,
    out: tl.tensor,  # [rows, WIDTH]
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    live, wanted = row < rows, column < WIDTH
    lane = tl.arange(0, BLOCK_STEP)
    x += row.to(tl.int64) * DEPTH + lane[None, :]
    weight += column.to(tl.int64) * DEPTH + lane[:, None]
    total = tl.full((BLOCK_ROWS, BLOCK_COLUMNS), 0.0, tl.float32)
    up = tl.full((BLOCK_ROWS, BLOCK_COLUMNS), 0.0, tl.float32)
    for step in tl.range(STEPS, num_stages=STAGES):  # asked for here, scales are prefetched too
        inside = (lane < STEP) & (step * STEP + lane < DEPTH)
        tile = tl.load(x + step * STEP, live & inside[None, :], 0.0)
        x_scale = 1.0 if scales is None else tl.load(x_scales + row * STEPS + step, live, 0.0)
        weights, offset = weight + step * STEP, step * OUTPUTS + column
        total = _accumulate(total, tile, x_scale, weights, scales, offset, inside[:, None], wanted)
        if ACTIVATION == "swiglu":
            weights, offset = weights + WIDTH * DEPTH, offset + WIDTH
            up = _accumulate(up, tile, x_scale, weights, scales, offset, inside[:, None], wanted)
    result = epilogue(total, up, bias, column, WIDTH, ACTIVATION)
    tl.store(out + row.to(tl.int64) * WIDTH + column, result, live & wanted)


def quantize(x: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """The twin of `quantize_runs`."""
    rows, width = x.shape
    runs, block_run = triton.cdiv(width, run), triton.next_power_of_2(run)
    block_runs = max(1, _QUANTIZE_BLOCK // block_run)
    values = x.new_empty(rows, runs, run, dtype=torch.int8)
    scales = x.new_empty(rows, runs, dtype=torch.float32)
    quantize_kernel[(triton.cdiv(rows * runs, block_runs),)](
        x, values, scales, rows * runs, width, runs, run, block_runs, block_run
    )
    return values, scales


def product(
    x: Tensor,
    matrix: Tensor | Int8Matrix,
    bias: Tensor | None,
    activation: Activation | None,
    dtype: torch.dtype,
) -> Tensor:
    """activation(x @ matrix.T + bias), summed in fp32 and returned in `dtype`."""
    weight = matrix.values if isinstance(matrix, Int8Matrix) else matrix
    if not x.numel() or not len(weight):
        return x.new_zeros(len(x), output_width(len(weight), activation), dtype=dtype)
    if isinstance(matrix, Int8Matrix):
        return kernel_product(x, matrix, bias, activation, dtype)
    x = x.to(matrix.dtype)
    # The process may have let cuBLAS round fp32 to tf32, and that setting is not ours to change.
    rounds = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    multiply = kernel_product if len(x) <= SMALL_BATCH_ROWS or rounds else library_product
    return multiply(x, matrix, bias, activation, dtype)


def library_product(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
    dtype: torch.dtype,
) -> Tensor:
    if dtype == x.dtype:
        out = torch.mm(x, matrix.T)
    elif x.is_cuda:
        out = torch.mm(x, matrix.T, out_dtype=dtype)
    else:  # torch has `out_dtype` on CUDA alone
        out = torch.mm(x.to(dtype), matrix.T.to(dtype))
    return bias_activation(out, bias, activation)


def kernel_product(
    x: Tensor,
    matrix: Tensor | Int8Matrix,
    bias: Tensor | None,
    activation: Activation | None,
    dtype: torch.dtype,
) -> Tensor:
    rows, weight = len(x), matrix.values.flatten(1) if isinstance(matrix, Int8Matrix) else matrix
    outputs, depth = weight.shape
    width = output_width(outputs, activation)
    block_rows = min(64, max(16, triton.next_power_of_2(rows)))
    row_blocks = triton.cdiv(rows, block_rows)
    # Few rows are bound by memory: narrow tiles keep every multiprocessor loading.
    widths = (32,) if activation == "swiglu" else (64, 32)
    block_columns = next((n for n in widths if row_blocks * width >= n * _PROGRAMS), 16)
    lines = block_rows + block_columns * outputs // width  # of x and the weight, in one step
    x_scales = scales = None
    if isinstance(matrix, Int8Matrix):
        x, x_scales = quantize(x, matrix.run)
        scales, step = matrix.scales.T.contiguous(), matrix.run
    else:
        step = 32 if x.dtype == torch.float32 else 16384 // triton.next_power_of_2(max(64, lines))
    block_step = max(32, triton.next_power_of_2(step))  # the least depth of an int8 product
    stages = _STAGED_BYTES // (lines * block_step * weight.element_size())
    out = x.new_empty(rows, width, dtype=dtype)
    product_kernel[row_blocks, triton.cdiv(width, block_columns)](
        *(x, x_scales, weight, scales, bias, out, rows, activation, outputs, width, depth, step),
        *(block_rows, block_columns, block_step, max(1, min(8, stages))),
    )
    return out
