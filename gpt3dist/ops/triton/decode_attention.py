"""Attention for single rows: RoPE, the KV write, split-KV and its merge, in one launch."""

import triton
import triton.language as tl

from gpt3dist.ops.triton.flash import (
    COUNT,
    END,
    FIELDS,
    FLOOR,
    ROW,
    START,
    TABLE,
    add_sink,
    attend_keys,
    finish_scores,
    store_softmax,
)
from gpt3dist.ops.triton.kv import PAGE, key_offset, norm_rotate, store_kv
from gpt3dist.ops.triton.language import (
    CACHE_LINE,
    arrives_last,
    prefetch,
    runtime_range,
    wait_for_inputs,
)


@triton.jit
def _merge(
    parts: tl.tensor,
    weights: tl.tensor,
    at: tl.tensor,  # [heads, 1]: each head's slot 0
    live: tl.tensor,  # [heads, 1]
    first: tl.tensor,
    end: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The partial softmax of the KV splits in slots [first, end)."""
    channel = tl.arange(0, BLOCK_SIZE)[None, None, :]
    peak = tl.full((at.shape[0],), FLOOR, tl.float32)
    total = tl.full((at.shape[0],), 0.0, tl.float32)
    context = tl.full((at.shape[0], BLOCK_SIZE), 0.0, tl.float32)
    for first_slot in runtime_range(first, end, BLOCK_SLOTS, num_stages=1):
        slot = first_slot + tl.arange(0, BLOCK_SLOTS)[None, :]
        written = live & (slot < end)
        weight = tl.load(weights + at + slot, written, -float("inf"), cache_modifier=".cg")
        source = parts + (at + slot)[:, :, None] * SIZE + channel
        part = tl.load(source, written[:, :, None] & (channel < SIZE), 0.0, cache_modifier=".cg")
        higher = tl.maximum(peak, tl.max(weight, 1))
        fade, weight = tl.exp2(peak - higher), tl.exp2(weight - higher[:, None])
        total = total * fade + tl.sum(weight, 1)
        context = context * fade[:, None] + tl.sum(part * weight[:, :, None], 1)
        peak = higher
    return peak, total, context


@triton.jit(do_not_specialize=["shared_slots", "least_keys"])
def decode_attention_kernel(
    qkv: tl.tensor,  # [rows, HEADS + 2 * KV_HEADS, SIZE] if WRITES_KV; else the rotated queries
    memory: tl.tensor,
    row_pages: tl.tensor,
    pages: tl.tensor,
    first_heads: tl.tensor,  # [KV_HEADS + 1]: the first query head of each KV head
    tiles: tl.tensor,
    out: tl.tensor,  # [rows, HEADS, SIZE]
    parts: tl.tensor,  # [tiles, HEADS, slots, SIZE]; None if nothing is split or shared
    weights: tl.tensor,  # [tiles, HEADS, slots]
    counters: tl.tensor,  # [tiles, KV_HEADS]
    shared_slots: tl.tensor,  # the first slots hold a shared prefix's splits, already written
    least_keys: tl.tensor,  # of a KV split
    scale: tl.tensor,  # this and the next five are `_score_arguments`
    slopes: tl.tensor,
    sinks: tl.tensor,
    SOFTCAP: tl.constexpr,
    ALIBI_SCALE: tl.constexpr,
    ALIBI_BFLOAT16: tl.constexpr,
    rope_rows: tl.tensor,  # this and the next eleven are `head_arguments`
    angles: tl.tensor,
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
    WRITES_KV: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,  # holds the query heads of one KV head
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    LANES: tl.constexpr = 16 if BLOCK_GROUP < 16 else BLOCK_GROUP  # a dot has 16 rows or more
    LINE: tl.constexpr = CACHE_LINE * 8 // memory.dtype.element_ty.primitive_bitwidth
    number, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, tile = tl.program_id(1), tiles + number * FIELDS
    row, position = tl.load(tile + ROW).to(tl.int64), tl.load(tile + END) - 1
    start, end = tl.load(tile + START), position if WRITES_KV else position + 1
    shares_prefix = start > 0
    if WINDOW:
        start = tl.maximum(start, position - WINDOW + 1)
    share = tl.maximum(tl.cdiv(end - start, tl.num_programs(1)), least_keys)
    share = tl.cdiv(share, BLOCK_KEYS) * BLOCK_KEYS
    splits = tl.maximum(tl.cdiv(end - start, share), 1)
    idle = (tl.load(tile + COUNT) == 0) | (split >= splits)
    start += split * share
    end = tl.minimum(end, start + share)
    table = pages + tl.load(tile + TABLE)
    first_head, end_head = tl.load(first_heads + kv_head), tl.load(first_heads + kv_head + 1)
    head = first_head + tl.arange(0, LANES)
    live, channel = head < end_head, tl.arange(0, BLOCK_SIZE)[None, :]
    if slopes is not None:
        slopes = tl.load(slopes + head, live, 0.0)[:, None]
    if WRITES_KV:
        slot = key_offset(tl.load(row_pages + row), kv_head, position, KV_HEADS, SIZE)
        if PAIRS > 0:
            angles += tl.load(rope_rows + row).to(tl.int64) * (2 * PAIRS)
    if parts is not None:  # few programs, so the GPU has bandwidth to spare while they wait
        key = start + tl.arange(0, 2 * BLOCK_KEYS)[:, None]
        page = tl.load(table + key // PAGE, key < end, 0)
        line = tl.arange(0, (BLOCK_SIZE + LINE - 1) // LINE)[None, :] * LINE
        lines = memory + key_offset(page, kv_head, key, KV_HEADS, SIZE) + line
        prefetch(lines, (key < end) & (line < SIZE))
        prefetch(lines + KV_HEADS * PAGE * SIZE, (key < end) & (line < SIZE))

    wait_for_inputs()
    if idle:
        return
    peak = tl.full((LANES,), FLOOR, tl.float32)
    total = tl.full((LANES,), 0.0, tl.float32)
    context = tl.full((LANES, BLOCK_SIZE), 0.0, tl.float32)
    if WRITES_KV:  # split 0 stores the row's own key and value, and starts its softmax with them
        source = qkv + row * (HEADS + 2 * KV_HEADS) * SIZE
        q = norm_rotate(
            *(source + head[:, None] * SIZE, live[:, None], channel, angles),
            *(query_gain, query_shift, query_epsilon, QUERY_RMS, SIZE, PAIRS, INTERLEAVED),
        ).to(memory.dtype.element_ty)
        source += (HEADS + kv_head) * SIZE
        k = norm_rotate(
            *(source, split == 0, channel, angles),
            *(key_gain, key_shift, key_epsilon, KEY_RMS, SIZE, PAIRS, INTERLEAVED),
        ).to(q.dtype)
        v = store_kv(source, memory + slot, k, split == 0, channel, KV_HEADS, SIZE).to(q.dtype)
        own = finish_scores(
            *(tl.sum(q.to(tl.float32) * k.to(tl.float32), 1, keep_dims=True), position),
            *(position, slopes, scale, SOFTCAP, ALIBI_SCALE, ALIBI_BFLOAT16),
        )
        peak = tl.where(split == 0, tl.max(own, 1), peak)
        total += (split == 0).to(tl.float32)
        context += v.to(tl.float32)
    else:
        source = qkv + (row * HEADS + head[:, None]) * SIZE + channel
        q = tl.load(source, live[:, None] & (channel < SIZE), 0.0)
    peak, total, context = attend_keys(
        *(q, peak, total, context, memory, table, kv_head, start, end),
        *(position, slopes, scale, SOFTCAP, ALIBI_SCALE, ALIBI_BFLOAT16),
        *(False, 0, False, KV_HEADS, SIZE, BLOCK_KEYS),
    )
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + head, live, 0.0), -float("inf"))
        peak, total, context = add_sink(peak, total, context, sink)

    if True if parts is None else (splits == 1) & ~shares_prefix:
        store_softmax(out, None, row * HEADS + head, live, peak, total, context, SIZE)
    else:
        slots = shared_slots + tl.num_programs(1)
        at = (number.to(tl.int64) * HEADS + head) * slots + shared_slots + split
        store_softmax(parts, weights, at, live, peak, total, context, SIZE)
        tl.debug_barrier()
        merges = splits == 1
        if splits > 1:
            merges = arrives_last(counters + tl.program_id(0), splits)
        if merges:
            member = first_head + tl.arange(0, BLOCK_GROUP)
            merged = _merge(
                *(parts, weights, (number.to(tl.int64) * HEADS + member[:, None]) * slots),
                *(member[:, None] < end_head, tl.where(shares_prefix, 0, shared_slots)),
                *(shared_slots + splits, SIZE, BLOCK_SLOTS, BLOCK_SIZE),
            )
            store_softmax(out, None, row * HEADS + member, member < end_head, *merged, SIZE)
