"""The online softmax over paged keys and values that both attention kernels share."""

import triton
import triton.language as tl

from gpt3dist.ops.triton import tiles
from gpt3dist.ops.triton.kv import PAGE, key_offset
from gpt3dist.ops.triton.language import dot, runtime_range

ROW, COUNT, TABLE, START, END, PART, FIELDS = map(
    tl.constexpr,
    (tiles.ROW, tiles.COUNT, tiles.TABLE, tiles.START, tiles.END, tiles.PART, tiles.FIELDS),
)
FLOOR = tl.constexpr(-1e30)  # the maximum before any key; -inf would give NaN in peak - peak


@triton.jit
def attend_keys(
    q: tl.tensor,  # [lanes, channels]; a lane is one query head of one row
    peak: tl.tensor,  # [lanes]: the largest score so far, in units of log(2)
    total: tl.tensor,  # [lanes]: the softmax denominator so far
    context: tl.tensor,  # [lanes, channels]: its numerator
    memory: tl.tensor,
    table: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    position: tl.tensor,  # [lanes], for the causal mask; None if every lane sees every key
    scale: tl.tensor,  # includes log2(e)
    WINDOW: tl.constexpr,
    WHOLE_BLOCKS: tl.constexpr,  # end - start is a multiple of BLOCK_KEYS
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds the keys [start, end) to a partial softmax. Scores and sums are fp32."""
    channel = tl.arange(0, q.shape[1])[None, :]
    for first_key in runtime_range(start, end, BLOCK_KEYS):
        key = first_key + tl.arange(0, BLOCK_KEYS)
        # The rest of a page may hold anything, NaN included.
        written = tl.full((BLOCK_KEYS,), True, tl.int1) if WHOLE_BLOCKS else key < end
        page = tl.load(table + key // PAGE, written, 0)
        source = memory + key_offset(page, kv_head, key, KV_HEADS, SIZE)[:, None] + channel
        wanted = written[:, None] & (channel < SIZE)
        k = tl.load(source, wanted, 0.0)
        v = tl.load(source + KV_HEADS * PAGE * SIZE, wanted, 0.0)
        scores = dot(q, tl.trans(k), tl.full((q.shape[0], BLOCK_KEYS), 0.0, tl.float32))
        seen = written[None, :]
        if position is not None:
            distance = position[:, None] - key[None, :]
            seen = seen & (distance >= 0)
            if WINDOW:
                seen = seen & (distance < WINDOW)
        scores = tl.where(seen, scores * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp2(peak - higher)
        p = tl.exp2(scores - higher[:, None])
        total = total * fade + tl.sum(p, 1)
        context = dot(p.to(v.dtype), v, context * fade[:, None])
        peak = higher
    return peak, total, context


@triton.jit
def store_softmax(
    out: tl.tensor,  # [any, SIZE]
    weights: tl.tensor,  # [any]: log2 of each denominator, for a KV split; otherwise None
    at: tl.tensor,  # [lanes]
    live: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    context: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    channel = tl.arange(0, context.shape[1])[None, :]
    total = tl.where(total == 0, 1.0, total)
    if weights is not None:
        tl.store(weights + at, peak + tl.log2(total), live)
    wanted = live[:, None] & (channel < SIZE)
    tl.store(out + at[:, None] * SIZE + channel, context / total[:, None], wanted)
