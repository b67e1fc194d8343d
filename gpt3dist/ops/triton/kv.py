"""Writing KV memory, which is [layers, pages, 2, heads, page tokens, head size]."""

import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.interface import Attention
from gpt3dist.ops.plan import PAGE_TOKENS
from gpt3dist.ops.triton.batch import DeviceBatch
from gpt3dist.ops.triton.norm import affine, moments

PAGE = tl.constexpr(PAGE_TOKENS)
_BLOCK = 1024  # elements of queries a program
_COPY_BLOCK = 4096


@triton.jit
def key_offset(
    page: tl.tensor, head: tl.tensor, position: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Where a key starts in one layer. Its value is HEADS * PAGE * SIZE further on."""
    return ((page.to(tl.int64) * (2 * HEADS) + head) * PAGE + position % PAGE) * SIZE


@triton.jit
def _norm_rotate(
    heads: tl.tensor,  # [heads, 1] pointers
    wanted: tl.tensor,
    channel: tl.tensor,  # [1, channels]
    angles: tl.tensor,  # this position's cosines, then sines
    gain: tl.tensor,
    shift: tl.tensor,
    epsilon: tl.tensor,
    RMS: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    inside = channel < SIZE
    x = tl.load(heads + channel, wanted & inside, 0.0).to(tl.float32)
    if gain is not None:
        centre, scale = moments(x, inside, epsilon, SIZE, RMS)
        x = affine((x - centre) * scale, gain, shift, channel, inside)
    if PAIRS > 0:
        turned = channel < 2 * PAIRS
        if INTERLEAVED:
            leads, pair, partner = channel % 2 == 0, channel // 2, channel ^ 1
        else:
            leads, pair, partner = channel < PAIRS, channel % PAIRS, (channel + PAIRS) % (2 * PAIRS)
        other = tl.load(heads + partner, wanted & turned, 0.0).to(tl.float32)
        if gain is not None:
            other = affine((other - centre) * scale, gain, shift, partner, turned)
        sin = tl.load(angles + PAIRS + pair, turned, 0.0)
        x = x * tl.load(angles + pair, turned, 1.0) + other * tl.where(leads, -sin, sin)
    return x


@triton.jit
def write_kv_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    memory: tl.tensor,
    positions: tl.tensor,
    row_pages: tl.tensor,
    table: tl.tensor,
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
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channel = tl.arange(0, BLOCK_SIZE)[None, :]
    position = tl.load(positions + row)
    if PAIRS > 0:
        table += position * (2 * PAIRS)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
    q = _norm_rotate(
        *(source, head < HEADS, channel, table, query_gain, query_shift, query_epsilon),
        *(QUERY_RMS, SIZE, PAIRS, INTERLEAVED),
    )
    tl.store(queries + (row * HEADS + head) * SIZE + channel, q, (head < HEADS) & (channel < SIZE))
    k = _norm_rotate(
        *(source + HEADS * SIZE, head < KV_HEADS, channel, table, key_gain, key_shift, key_epsilon),
        *(KEY_RMS, SIZE, PAIRS, INTERLEAVED),
    )
    live = (head < KV_HEADS) & (channel < SIZE)
    v = tl.load(source + (HEADS + KV_HEADS) * SIZE + channel, live)
    target = memory + key_offset(tl.load(row_pages + row), head, position, KV_HEADS, SIZE) + channel
    tl.store(target, k, live)
    tl.store(target + KV_HEADS * PAGE * SIZE, v, live)


@triton.jit(do_not_specialize=["pages"])
def copy_pages_kernel(
    memory: tl.tensor, copies: tl.tensor, pages: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    pair = copies + 2 * tl.program_id(0)
    first = tl.program_id(1).to(tl.int64) * pages
    at = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(memory + (first + tl.load(pair)) * SIZE + at, at < SIZE)
    tl.store(memory + (first + tl.load(pair + 1)) * SIZE + at, x, at < SIZE)


def write_kv(batch: DeviceBatch, qkv: Tensor, spec: Attention) -> Tensor:
    """Norms and rotates queries and keys, stores keys and values, and returns the queries."""
    memory, heads = batch.kv_memory[spec.layer], len(spec.kv_of_head)
    queries = memory.new_empty(len(qkv), heads, spec.head_size)
    table, interleaved = spec.rotation or (None, False)
    no_norm = None, None, 0.0, False
    block_size = triton.next_power_of_2(spec.head_size)
    block_heads = max(1, _BLOCK // block_size)
    write_kv_kernel[len(qkv), triton.cdiv(heads, block_heads)](
        *(qkv, queries, memory, batch.positions, batch.row_pages, table),
        *(spec.query_norm or no_norm),
        *(spec.key_norm or no_norm),
        HEADS=heads,
        KV_HEADS=spec.kv_heads,
        SIZE=spec.head_size,
        PAIRS=0 if table is None else table.shape[2],
        INTERLEAVED=interleaved,
        BLOCK_HEADS=block_heads,
        BLOCK_SIZE=block_size,
    )
    return queries


def copy_pages(memory: Tensor, copies: Tensor) -> None:
    """Copies each (source, destination) pair of the flat `copies` in every layer."""
    if len(copies) and memory.numel():
        layers, pages = memory.shape[:2]
        size = memory.stride(1)
        grid = len(copies) // 2, layers, triton.cdiv(size, _COPY_BLOCK)
        copy_pages_kernel[grid](memory, copies, pages, size, _COPY_BLOCK)
