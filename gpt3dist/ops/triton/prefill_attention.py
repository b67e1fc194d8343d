"""Attention for tiles of many rows: a prompt's, or those of beams over the prefix they share."""

import triton
import triton.language as tl

from gpt3dist.ops.triton.flash import (
    COUNT,
    END,
    FIELDS,
    FLOOR,
    PART,
    ROW,
    START,
    TABLE,
    add_sink,
    attend_keys,
    store_softmax,
)
from gpt3dist.ops.triton.language import wait_for_inputs


@triton.jit(do_not_specialize=["slots"])
def prefill_attention_kernel(
    queries: tl.tensor,  # [rows, HEADS, SIZE]
    memory: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    first_heads: tl.tensor,  # [KV_HEADS + 1]: the first query head of each KV head
    tiles: tl.tensor,
    out: tl.tensor,  # like `queries`, or [decoded rows, HEADS, slots, SIZE] with `weights`
    weights: tl.tensor,  # [decoded rows, HEADS, slots]; KV split i goes to slot i
    slots: tl.tensor,
    scale: tl.tensor,  # this and the next five are `_score_arguments`
    slopes: tl.tensor,
    sinks: tl.tensor,
    SOFTCAP: tl.constexpr,
    ALIBI_SCALE: tl.constexpr,
    ALIBI_BFLOAT16: tl.constexpr,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the most query heads of one KV head
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,  # programs that share a tile's (row, query head) lanes
    BLOCK_LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    # A prompt's last tiles have the most keys, so they start first.
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, block, split = number % KV_HEADS, number // KV_HEADS, tl.program_id(1)
    tile = tiles + block // BLOCKS * FIELDS
    first_lane = block % BLOCKS * BLOCK_LANES
    count = tl.load(tile + COUNT)
    lane = first_lane + tl.arange(0, BLOCK_LANES)
    member = lane // GROUP
    row = (tl.load(tile + ROW) + member).to(tl.int64)
    head = tl.load(first_heads + kv_head) + lane % GROUP
    live = (member < count) & (head < tl.load(first_heads + kv_head + 1))
    position = tl.load(positions + row, member < count, -1)
    latest = tl.max(position)
    earliest = tl.min(tl.where(member < count, position, latest))
    start, end = tl.load(tile + START), tl.minimum(tl.load(tile + END), latest + 1)
    if WINDOW:
        start = tl.maximum(start, earliest - WINDOW + 1)
    share = tl.cdiv(tl.maximum(end - start, 0), tl.num_programs(1) * BLOCK_KEYS) * BLOCK_KEYS
    start += split * share
    end = tl.minimum(end, start + share)
    table = pages + tl.load(tile + TABLE)
    if slopes is not None:
        slopes = tl.load(slopes + head, live, 0.0)[:, None]

    wait_for_inputs()
    if first_lane >= count * GROUP:
        return
    channel = tl.arange(0, BLOCK_SIZE)[None, :]
    at = row * HEADS + head
    q = tl.load(queries + at[:, None] * SIZE + channel, live[:, None] & (channel < SIZE), 0.0)
    peak = tl.full((BLOCK_LANES,), FLOOR, tl.float32)
    total = tl.full((BLOCK_LANES,), 0.0, tl.float32)
    context = tl.full((BLOCK_LANES, BLOCK_SIZE), 0.0, tl.float32)
    if not WINDOW:  # the blocks before the causal diagonal need no mask
        unmasked = tl.maximum(tl.minimum(end, earliest + 1) - start, 0) // BLOCK_KEYS * BLOCK_KEYS
        peak, total, context = attend_keys(
            *(q, peak, total, context, memory, table, kv_head, start, start + unmasked),
            *(position[:, None], slopes, scale, SOFTCAP, ALIBI_SCALE, ALIBI_BFLOAT16),
            *(False, 0, True, KV_HEADS, SIZE, BLOCK_KEYS),
        )
        start += unmasked
    peak, total, context = attend_keys(
        *(q, peak, total, context, memory, table, kv_head, start, end),
        *(position[:, None], slopes, scale, SOFTCAP, ALIBI_SCALE, ALIBI_BFLOAT16),
        *(True, WINDOW, False, KV_HEADS, SIZE, BLOCK_KEYS),
    )
    if weights is not None:
        at = ((tl.load(tile + PART) + member).to(tl.int64) * HEADS + head) * slots + split
    elif sinks is not None:  # a decoded row's sink comes with its own keys
        peak, total, context = add_sink(peak, total, context, tl.load(sinks + head, live, 0.0))
    store_softmax(out, weights, at, live, peak, total, context, SIZE)
