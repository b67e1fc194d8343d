"""The online softmax over paged keys and values that both attention kernels share."""

import math

import triton
import triton.language as tl

from gpt3dist.ops.triton import tiles
from gpt3dist.ops.triton.activation import soft_cap
from gpt3dist.ops.triton.kv import PAGE, key_offset
from gpt3dist.ops.triton.language import dot, runtime_range

ROW, COUNT, TABLE, START, END, PART, FIELDS = map(
    tl.constexpr,
    (tiles.ROW, tiles.COUNT, tiles.TABLE, tiles.START, tiles.END, tiles.PART, tiles.FIELDS),
)
FLOOR = tl.constexpr(-1e30)  # the maximum before any key; -inf would give NaN in peak - peak
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    """To nearest, ties to even. The interpreter's own cast would truncate."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def finish_scores(
    dots: tl.tensor,  # [lanes, keys]
    key: tl.tensor,  # [1, keys] positions
    position: tl.tensor,  # [lanes, 1], or one for all lanes
    slope: tl.tensor,  # [lanes, 1]; None without ALiBi
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    ALIBI_SCALE: tl.constexpr,
    ALIBI_BFLOAT16: tl.constexpr,
) -> tl.tensor:
    """Scaled, soft-capped and biased scores, in units of log(2)."""
    scores = dots * (scale * LOG2_E)
    if SOFTCAP > 0:
        scores = soft_cap(scores, SOFTCAP * LOG2_E)
    if slope is not None:
        if ALIBI_BFLOAT16:
            bias = _round_to_bfloat16(slope * _round_to_bfloat16(key.to(tl.float32)))
        else:
            bias = slope * (key - position).to(tl.float32)
        scores += bias * (ALIBI_SCALE * LOG2_E)
    return scores


@triton.jit
def add_sink(
    peak: tl.tensor, total: tl.tensor, context: tl.tensor, sink: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A partial softmax with one more logit for each lane, which has no value."""
    higher = tl.maximum(peak, sink * LOG2_E)
    fade = tl.exp2(peak - higher)
    return higher, total * fade + tl.exp2(sink * LOG2_E - higher), context * fade[:, None]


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
    position: tl.tensor,  # this and the next five are as in `finish_scores`
    slope: tl.tensor,
    scale: tl.tensor,
    SOFTCAP: tl.constexpr,
    ALIBI_SCALE: tl.constexpr,
    ALIBI_BFLOAT16: tl.constexpr,
    MASKED: tl.constexpr,  # some lanes may not see some keys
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
        if MASKED:
            distance = position - key[None, :]
            seen = seen & (distance >= 0)
            if WINDOW:
                seen = seen & (distance < WINDOW)
        scores = finish_scores(
            scores, key[None, :], position, slope, scale, SOFTCAP, ALIBI_SCALE, ALIBI_BFLOAT16
        )
        scores = tl.where(seen, scores, -float("inf"))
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
