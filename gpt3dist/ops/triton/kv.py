"""Writing KV memory, which is [layers, pages, 2, heads, page tokens, head size]."""

import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.interface import Attention
from gpt3dist.ops.plan import PAGE_TOKENS
from gpt3dist.ops.triton.batch import DeviceBatch
from gpt3dist.ops.triton.gpu import Gpu
from gpt3dist.ops.triton.language import wait_for_inputs
from gpt3dist.ops.triton.norm import NO_NORM, moments

PAGE = tl.constexpr(PAGE_TOKENS)
_BLOCK = 1024  # elements of queries a program
_COPY_BLOCK = 16384


@triton.jit
def key_offset(
    page: tl.tensor, head: tl.tensor, position: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Where a key starts in one layer. Its value is HEADS * PAGE * SIZE further on."""
    return ((page.to(tl.int64) * (2 * HEADS) + head) * PAGE + position % PAGE) * SIZE


@triton.jit
def _affine(
    x: tl.tensor, gain: tl.tensor, shift: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    x *= tl.load(gain + column, inside, 0.0)
    if shift is not None:
        x += tl.load(shift + column, inside, 0.0)
    return x


@triton.jit
def norm_rotate(
    heads: tl.tensor,  # [heads, 1] pointers
    wanted: tl.tensor,
    channel: tl.tensor,  # [1, channels]
    angles: tl.tensor,  # this row's cosines, then sines
    gain: tl.tensor,
    shift: tl.tensor,
    epsilon: tl.tensor,
    RMS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Query or key heads in fp32, after their norm and RoPE."""
    inside = channel < SIZE
    x = tl.load(heads + channel, wanted & inside, 0.0).to(tl.float32)
    if PAIRS > 0:
        turned = channel < 2 * PAIRS
        if INTERLEAVED:
            leads, pair, partner = channel % 2 == 0, channel // 2, channel ^ 1
        else:
            leads, pair, partner = channel < PAIRS, channel % PAIRS, (channel + PAIRS) % (2 * PAIRS)
        other = tl.load(heads + partner, wanted & turned, 0.0).to(tl.float32)
        cos, sin = tl.load(angles + pair, turned, 1.0), tl.load(angles + PAIRS + pair, turned, 0.0)
    if gain is not None:
        centre, scale = moments(x, inside, epsilon, SIZE, RMS)
        x = _affine((x - centre) * scale, gain, shift, channel, inside)
        if PAIRS > 0:
            other = _affine((other - centre) * scale, gain, shift, partner, turned)
    if PAIRS > 0:
        x = x * cos + other * tl.where(leads, -sin, sin)
    return x


@triton.jit
def store_kv(
    source: tl.tensor,  # [heads, 1] pointers to a row's keys in the QKV matmul's output
    target: tl.tensor,  # the same in KV memory
    k: tl.tensor,
    live: tl.tensor,
    channel: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Stores the rotated keys `k` and their values, and returns the values."""
    live &= channel < SIZE
    v = tl.load(source + KV_HEADS * SIZE + channel, live, 0.0)
    tl.store(target + channel, k, live)
    tl.store(target + KV_HEADS * PAGE * SIZE + channel, v, live)
    return v


@triton.jit
def write_kv_kernel(
    qkv: tl.tensor,  # [rows, HEADS + 2 * KV_HEADS, SIZE]
    queries: tl.tensor,
    memory: tl.tensor,
    positions: tl.tensor,
    row_pages: tl.tensor,
    rope_rows: tl.tensor,  # this and the next eleven are `head_arguments`
    table: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    query_gain: tl.tensor,
    query_shift: tl.tensor,
    query_epsilon: tl.tensor,
    QUERY_RMS: tl.constexpr,
    key_gain: tl.tensor,
    key_shift: tl.tensor,
    key_epsilon: tl.tensor,
    KEY_RMS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channel = tl.arange(0, BLOCK_SIZE)[None, :]
    slot = key_offset(tl.load(row_pages + row), head, tl.load(positions + row), KV_HEADS, SIZE)
    if PAIRS > 0:
        table += tl.load(rope_rows + row).to(tl.int64) * (2 * PAIRS)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
    wait_for_inputs()
    q = norm_rotate(
        *(source, head < HEADS, channel, table, query_gain, query_shift, query_epsilon),
        *(QUERY_RMS, SIZE, PAIRS, INTERLEAVED),
    )
    k = norm_rotate(
        *(source + HEADS * SIZE, head < KV_HEADS, channel, table, key_gain, key_shift, key_epsilon),
        *(KEY_RMS, SIZE, PAIRS, INTERLEAVED),
    )
    store_kv(source + HEADS * SIZE, memory + slot, k, head < KV_HEADS, channel, KV_HEADS, SIZE)
    tl.store(queries + (row * HEADS + head) * SIZE + channel, q, (head < HEADS) & (channel < SIZE))


@triton.jit(do_not_specialize=["pages"])
def copy_pages_kernel(
    memory: tl.tensor,
    copies: tl.tensor,  # [copies, 3]: source, destination, and the tokens that the page holds
    pages: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    copy = copies + 3 * tl.program_id(0)
    first = tl.program_id(1).to(tl.int64) * pages
    at = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    live = (at < PAGE_SIZE) & (at // HEAD_SIZE % PAGE < tl.load(copy + 2))
    x = tl.load(memory + (first + tl.load(copy)) * PAGE_SIZE + at, live)
    tl.store(memory + (first + tl.load(copy + 1)) * PAGE_SIZE + at, x, live)


def head_arguments(batch: DeviceBatch, spec: Attention) -> tuple[object, ...]:
    """What a kernel needs to norm and rotate queries and keys."""
    table, interleaved = spec.rotation or (None, False)
    rope = batch.step.rope_rows, table, 0 if table is None else table.shape[2], interleaved
    return *rope, *(spec.query_norm or NO_NORM), *(spec.key_norm or NO_NORM)


def write_kv(batch: DeviceBatch, qkv: Tensor, spec: Attention, gpu: Gpu) -> Tensor:
    """Norms and rotates queries and keys, stores keys and values, and returns the queries."""
    memory, heads = batch.kv_memory[spec.layer], len(spec.kv_of_head)
    queries = memory.new_empty(len(qkv), heads, spec.head_size)
    block_size = triton.next_power_of_2(spec.head_size)
    block_heads = max(1, _BLOCK // block_size)
    write_kv_kernel[len(qkv), triton.cdiv(heads, block_heads)](
        *(qkv, queries, memory, batch.positions, batch.step.row_pages),
        *(*head_arguments(batch, spec), heads, spec.kv_heads, spec.head_size),
        *(block_heads, block_size),
        launch_pdl=gpu.overlap,
    )
    return queries


def copy_pages(memory: Tensor, copies: Tensor) -> None:
    """Makes each copy of the flat `copies` in every layer."""
    if len(copies) and memory.numel():
        layers, pages = memory.shape[:2]
        size = memory.stride(1)
        grid = len(copies) // 3, layers, triton.cdiv(size, _COPY_BLOCK)
        copy_pages_kernel[grid](
            memory, copies, pages, size, memory.shape[-1], _COPY_BLOCK, num_warps=8
        )
