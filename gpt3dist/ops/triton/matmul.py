"""Linear layers: `matvec` for one row, a split-K kernel for few rows and W8A8, else cuBLAS."""

from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.interface import Activation, Norm
from gpt3dist.ops.reference.int8 import Int8Matrix, TorchMatrix, matrix_values
from gpt3dist.ops.reference.packed import PackedMatrix
from gpt3dist.ops.triton.activation import bias_activation, epilogue, output_width
from gpt3dist.ops.triton.gpu import Gpu
from gpt3dist.ops.triton.int8 import quantize
from gpt3dist.ops.triton.language import CACHE_LINE, arrives_last, dot, prefetch, wait_for_inputs
from gpt3dist.ops.triton.matvec import matvec, suits_matvec
from gpt3dist.ops.triton.norm import AddNorm, add_norm
from gpt3dist.ops.triton.packed import Packing, dequantize, dequantize_tile, packing
from gpt3dist.ops.triton.packed_matvec import packed_matvec, suits_packed_matvec
from gpt3dist.ops.triton.split_norm import (
    HalfNormed,
    ResidualSum,
    RowSquares,
    add_residual,
    load_squares,
)

# Float matmuls of up to this many rows use our kernel. tools/gpu_check.py times it against cuBLAS.
SMALL_BATCH_ROWS = 16
# Past this many rows, packed weights are dequantized once, for cuBLAS, instead of for each tile.
PACKED_ROWS = 128
_COLUMNS = 64  # of a tile, except for int8 prompts
_STAGED_BYTES = 88 * 1024  # of tiles in flight; a program has 99 KiB on any GPU since Ampere

# A matmul's input: rows, or a norm that the matmul is to compute or to finish.
Normed: TypeAlias = AddNorm | HalfNormed | Tensor


class MatmulTiling(NamedTuple):
    rows: int  # of the input
    columns: int  # rows of the weight; for SwiGLU, half are the gate's
    depth: int  # inputs in one step of the loop
    stages: int
    splits: int  # programs that share a tile's inputs (split-K)
    warps: int
    prefetched: int = 4  # cache lines of each weight row that L2 is asked for before the input


class Assignment(NamedTuple):
    """Which rows each expert multiplies. Row r's choice j has the slot r * top_k + j."""

    counts: Tensor  # int32 [experts]
    slots: Tensor  # int32 [experts, rows]: each expert's first `count`, in any order
    weights: Tensor  # fp32 [rows, top_k]


@triton.jit
def _expert_tile(
    counts: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert (EXPERTS if it has no work), its slots, and which of them exist."""
    each = tl.arange(0, BLOCK_EXPERTS)
    count = tl.load(counts + each, each < EXPERTS, 0)
    ends = tl.cumsum(tl.cdiv(count, BLOCK_ROWS))
    before = (ends <= tl.program_id(0)) & (each < EXPERTS)
    expert = tl.sum(before.to(tl.int32))
    at = (tl.program_id(0) - tl.max(tl.where(before, ends, 0))) * BLOCK_ROWS
    at += tl.arange(0, BLOCK_ROWS)
    live = at < tl.sum(tl.where(each == expert, count, 0))
    return expert, tl.load(slots + expert * rows + at, live, 0), live


@triton.jit(do_not_specialize=["rows"])
def matmul_kernel(
    x: tl.tensor,  # [rows, DEPTH]
    x_scales: tl.tensor,  # [rows, STEPS], for int8
    weight: tl.tensor,  # [EXPERTS * OUTPUTS, DEPTH]
    scales: tl.tensor,  # [STEPS, EXPERTS * OUTPUTS], for int8
    packed: Packing,  # if `weight` is a PackedMatrix's codes
    bias: tl.tensor,
    out: tl.tensor,  # [rows, WIDTH]
    partials: tl.tensor,  # fp32 [tiles, SPLITS, BLOCK_COLUMNS, BLOCK_ROWS]
    counters: tl.tensor,  # [tiles]
    rows: tl.tensor,
    norm: RowSquares,  # if `x` is a HalfNormed's `gained`
    summed: ResidualSum,  # if `out` is to be a HalfNormed's `total`
    counts: tl.tensor,  # this and the next five are for experts: see `Assignment`
    slots: tl.tensor,
    factors: tl.tensor,  # [rows * top_k] routing weights, by which the results are multiplied
    EXPERTS: tl.constexpr,
    SLOTS_PER_INPUT: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_STEP: tl.constexpr,
    STAGES: tl.constexpr,
    SPLITS: tl.constexpr,
    PREFETCHED: tl.constexpr,
) -> None:
    """As weight @ x.T: Hopper's tensor cores take 64 rows on the left and few on the right."""
    PACKED: tl.constexpr = weight.dtype.element_ty == tl.uint8
    GATED: tl.constexpr = OUTPUTS != WIDTH
    COLUMNS: tl.constexpr = BLOCK_COLUMNS // 2 if GATED else BLOCK_COLUMNS
    STEPS: tl.constexpr = (DEPTH + STEP - 1) // STEP
    SHARE: tl.constexpr = (STEPS + SPLITS - 1) // SPLITS
    EVEN: tl.constexpr = STEP == BLOCK_STEP and SHARE * SPLITS * STEP == DEPTH
    index = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[:, None]
    output = index // 2 if GATED else index  # gate and up rows alternate
    held = output < WIDTH
    weight_row = output + index % 2 * WIDTH if GATED else output
    first = tl.program_id(2) * SHARE
    lane = tl.arange(0, BLOCK_STEP)
    if not PACKED:
        weight += weight_row.to(tl.int64) * DEPTH
    if PREFETCHED:
        LINE: tl.constexpr = CACHE_LINE * 8 // weight.dtype.element_ty.primitive_bitwidth
        line = first * STEP + tl.arange(0, PREFETCHED)[None, :] * LINE
        prefetch(weight + line, held & (line < tl.minimum(DEPTH, (first + SHARE) * STEP)))

    wait_for_inputs()
    if counts is None:
        row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        row_live = row < rows
    else:
        expert, row, row_live = _expert_tile(
            counts, slots, rows, EXPERTS, BLOCK_EXPERTS, BLOCK_ROWS
        )
        if expert == EXPERTS:
            return
        if not PACKED:
            weight += expert.to(tl.int64) * (OUTPUTS * DEPTH)
        weight_row += expert * OUTPUTS
        if bias is not None:
            bias += expert * OUTPUTS
    x_row, live = (row // SLOTS_PER_INPUT).to(tl.int64)[None, :], row_live[None, :]
    x += x_row * DEPTH + lane[:, None]
    if norm is not None:  # asked for before the loop, and needed only after it
        squares = load_squares(norm, row[:, None], row_live[:, None])
    total = tl.full((BLOCK_COLUMNS, BLOCK_ROWS), 0.0, tl.float32)
    for done in tl.range(SHARE, num_stages=STAGES):  # asked for here, scales are pipelined too
        step = first + done
        inside = lane < BLOCK_STEP if EVEN else (lane < STEP) & (step * STEP + lane < DEPTH)
        if not PACKED:
            w = tl.load(weight + lane[None, :] + step * STEP, held & inside[None, :], 0.0)
        else:
            w = dequantize_tile(weight, packed, weight_row.to(tl.int64), held, step * STEP, STEP)
            w = w.to(x.dtype.element_ty)
        tile = tl.load(x + step * STEP, live & inside[:, None], 0.0)
        if scales is None:
            total = dot(w, tile, total)
        else:
            scale = tl.load(
                scales + step * (EXPERTS * OUTPUTS) + weight_row, held & (step < STEPS), 0.0
            )
            x_scale = tl.load(x_scales + x_row * STEPS + step, live & (step < STEPS), 0.0)
            total += tl.dot(w, tile, out_dtype=tl.int32).to(tl.float32) * scale * x_scale

    if SPLITS > 1:  # the last program adds the partial sums, always in the same order
        SIZE: tl.constexpr = BLOCK_COLUMNS * BLOCK_ROWS
        number = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        # Not a reshaped range: the compiler would lose its contiguity, and scatter the accesses.
        place = tl.arange(0, BLOCK_COLUMNS)[:, None] * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        partials += number * SPLITS * SIZE + place
        tl.store(partials + tl.program_id(2) * SIZE, total)
        if not arrives_last(counters + number, SPLITS):
            return
        total = tl.load(partials, cache_modifier=".cg")
        for split in tl.static_range(1, SPLITS):
            total += tl.load(partials + split * SIZE, cache_modifier=".cg")
    if norm is not None:
        total *= tl.rsqrt(tl.sum(squares, 1) / DEPTH + norm.epsilon)[None, :]
    if GATED:
        gate, up = total.T.reshape(BLOCK_ROWS, COLUMNS, 2).split()
    else:
        gate, up = total.T, total.T
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    result = epilogue(gate, up, bias, column, WIDTH, ACTIVATION, GATED)
    if factors is not None:
        result *= tl.load(factors + row, row_live, 0.0)[:, None]
    if summed is not None:
        result = add_residual(result, summed, row[:, None], column, row_live[:, None], WIDTH)
    target = out + row[:, None].to(tl.int64) * WIDTH + column
    tl.store(target, result, row_live[:, None] & (column < WIDTH))


def row_count(x: Normed) -> int:
    return len(x if isinstance(x, Tensor) else x.total)


def linear(
    x: Normed,
    matrix: TorchMatrix,
    bias: Tensor | None,
    activation: Activation | None,
    dtype: torch.dtype,
    gpu: Gpu,
    out: Tensor | None = None,
) -> Tensor:
    """activation(x @ matrix.T + bias), summed in fp32 and returned in `dtype`, or in `out`."""
    weight, rows = matrix_values(matrix), row_count(x)
    if out is None:
        out = weight.new_empty(rows, output_width(len(weight), activation), dtype=dtype)
    if isinstance(x, HalfNormed):
        kernel_matmul(x.gained, matrix, bias, activation, out, gpu, norm=x.row_squares())
        return out
    if rows == 1 and weight.numel():
        if not isinstance(matrix, PackedMatrix) and suits_matvec(matrix):
            matvec(x, matrix, bias, activation, out, gpu)
            return out
        if isinstance(matrix, PackedMatrix) and suits_packed_matvec(matrix):
            packed_matvec(x, matrix, bias, activation, out, gpu)
            return out
    inputs = torch.float32 if isinstance(matrix, Int8Matrix) else matrix.dtype
    x = x.to(inputs) if isinstance(x, Tensor) else add_norm(x, inputs, gpu)
    if not rows or not weight.numel():
        return out.zero_()
    # The process may have let cuBLAS round fp32 to tf32, and that setting is not ours to change.
    rounds = inputs == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    few = PACKED_ROWS if isinstance(matrix, PackedMatrix) else SMALL_BATCH_ROWS
    if isinstance(matrix, Int8Matrix) or rows <= few or rounds:
        kernel_matmul(x, matrix, bias, activation, out, gpu)
    else:
        floats = matrix if isinstance(matrix, Tensor) else dequantize(matrix, inputs)
        library_matmul(x, floats, bias, activation, out, gpu)
    return out


def linear_into_norm(
    x: Tensor,
    matrix: TorchMatrix,
    bias: Tensor | None,
    residual: Tensor,
    scale: float,
    norm: Norm,
    gpu: Gpu,
) -> HalfNormed:
    """Begins the RMSNorm of (x @ matrix.T + bias) * scale + residual, for `linear` to finish."""
    rows, width = residual.shape
    total = torch.empty_like(residual, dtype=torch.float32)
    gained, squares = x.new_empty(rows, width), total.new_empty(rows, triton.cdiv(width, _COLUMNS))
    summed = ResidualSum(residual, float(scale), norm.weight, gained, squares)
    kernel_matmul(x, matrix, bias, None, total, gpu, summed=summed)
    return HalfNormed(total, norm, gained, squares)


def library_matmul(
    x: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
    out: Tensor,
    gpu: Gpu,
) -> None:
    product = out if out.shape[1] == len(matrix) else out.new_empty(len(x), len(matrix))
    if out.dtype == x.dtype:
        torch.mm(x, matrix.T, out=product)
    elif x.is_cuda:
        torch.mm(x, matrix.T, out_dtype=out.dtype, out=product)
    else:  # torch has `out_dtype` on CUDA alone
        torch.mm(x.to(out.dtype), matrix.T.to(out.dtype), out=product)
    if bias is not None or activation is not None:
        bias_activation(product, bias, activation, out, gpu)


def matmul_tiling(
    rows: int, outputs: int, depth: int, item_size: int, group_size: int, gpu: Gpu
) -> MatmulTiling:
    """`group_size` is that of int8 weights, and 0 for floats."""
    step = group_size or (32 if item_size == 4 else 128)
    if 0 < group_size <= 128 and rows // 128 * (outputs // 128) >= gpu.multiprocessors // 2:
        # An int8 prompt is bound by arithmetic, and large tiles load each operand half as often.
        block_rows, columns, splits = 128, 128, 1
    else:  # bound by memory: split-K gives each multiprocessor up to two programs that load
        block_rows, columns = min(64, max(16, triton.next_power_of_2(rows))), _COLUMNS
        tiles = triton.cdiv(rows, block_rows) * triton.cdiv(outputs, columns)
        most = max(1, min(8, 2 * gpu.multiprocessors // tiles, depth // (4 * step)))
        splits = 1 << most.bit_length() - 1  # a power of two divides common depths evenly
    stage_bytes = (block_rows + columns) * max(32, triton.next_power_of_2(step)) * item_size
    stages = max(1, min(4, _STAGED_BYTES // stage_bytes))
    return MatmulTiling(block_rows, columns, step, stages, splits, warps=columns // 16)


def kernel_matmul(
    x: Tensor,
    matrix: TorchMatrix,
    bias: Tensor | None,
    activation: Activation | None,
    out: Tensor,
    gpu: Gpu,
    experts: Assignment | None = None,
    weighted: bool = False,
    norm: RowSquares | None = None,
    summed: ResidualSum | None = None,
) -> None:
    """With `experts`, `matrix` stacks theirs and `out` has a row for each slot. `x` has one for
    each slot or for each token. `weighted` results are multiplied by their routing weights."""
    weight, scales, x_scales, group_size = matrix_values(matrix), None, None, 0
    if isinstance(matrix, Int8Matrix):
        scales, group_size = matrix.scales.T, matrix.group_size
        x, x_scales = quantize(x, group_size, gpu)
    (rows, width), (outputs, depth) = out.shape, weight.shape
    if isinstance(matrix, PackedMatrix):
        depth = matrix.inputs
    count = len(experts.counts) if experts else 1
    outputs, typical = (
        outputs // count,
        min(rows, triton.cdiv(2 * rows, count)),
    )  # routing is uneven
    tiling, packed = matmul_tiling(typical, outputs, depth, x.element_size(), group_size, gpu), None
    if isinstance(matrix, PackedMatrix):
        tiling, packed = tiling._replace(prefetched=0), packing(matrix, tiling.depth)
    row_tiles = triton.cdiv(rows, tiling.rows)
    routed: tuple[object, ...] = None, None, None, 1, 1, 1
    if experts:  # each chosen expert may end in a partly filled tile
        tiling = tiling._replace(splits=1, prefetched=0)
        row_tiles = min(rows, rows // tiling.rows + count)
        factors = experts.weights if weighted else None
        routed = *experts[:2], factors, count, rows // len(x), triton.next_power_of_2(count)
        rows = len(experts.weights)
    grid = row_tiles, triton.cdiv(outputs, tiling.columns), tiling.splits
    partials = None
    if tiling.splits > 1:
        partials = out.new_empty(*grid, tiling.columns, tiling.rows, dtype=torch.float32)
    block_step = max(32, triton.next_power_of_2(tiling.depth))  # the least depth of an int8 dot
    matmul_kernel[grid](
        *(x, x_scales, weight, scales, packed, bias, out, partials, gpu.counters, rows),
        *(norm, summed, *routed),
        *(activation, outputs, width, depth, tiling.depth, tiling.rows, tiling.columns),
        *(block_step, tiling.stages, tiling.splits, tiling.prefetched * gpu.overlap),
        num_warps=tiling.warps,
        launch_pdl=gpu.overlap,
    )
