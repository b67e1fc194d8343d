"""Paged attention with scale, mask and softmax inside. Scores and sums are always fp32.

One kernel serves every kind of tile. A decoded row's keys are cut into parts (its shared prefix,
its own pages, and splits of each); a second kernel merges the parts by their softmax weights.
"""

import math
from bisect import bisect_left
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.interface import Attention
from gpt3dist.ops.triton import tiles as fields
from gpt3dist.ops.triton.batch import DeviceBatch
from gpt3dist.ops.triton.kv import PAGE, key_offset
from gpt3dist.ops.triton.language import dot, runtime_range

_ROW, _COUNT, _TABLE, _START, _END, _PART, _FIELDS = map(
    tl.constexpr,
    (fields.ROW, fields.COUNT, fields.TABLE, fields.START, fields.END, fields.PART, fields.FIELDS),
)
_FAR = tl.constexpr(1 << 30)  # beyond any position
_FLOOR = tl.constexpr(-1e30)  # the peak before any key; -inf would give NaN in peak - peak
_MOST_SPLITS = 32
_TILE_BYTES = 16384  # of queries, keys or values
_MERGE_BLOCK = 4096


@triton.jit(do_not_specialize=["first_slot", "slots"])
def attention_kernel(
    queries: tl.tensor,  # [rows, HEADS, SIZE]
    memory: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    first_heads: tl.tensor,  # [KV_HEADS + 1]: the first query head of each KV head
    tiles: tl.tensor,
    out: tl.tensor,  # like `queries`, or [decoded rows, HEADS, slots, SIZE] with `weights`
    weights: tl.tensor,  # [decoded rows, HEADS, slots]: log2 of each part's softmax sum
    first_slot: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,  # includes log2(e)
    window: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the most query heads of one KV head
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,  # programs that share a tile's (row, query head) lanes
    BLOCK_LANES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    tile = tiles + tl.program_id(0) // BLOCKS * _FIELDS
    first_lane = tl.program_id(0) % BLOCKS * BLOCK_LANES
    kv_head, split = tl.program_id(1), tl.program_id(2)
    count = tl.load(tile + _COUNT)
    if first_lane >= count * GROUP:
        return
    lane = first_lane + tl.arange(0, BLOCK_LANES)
    member = lane // GROUP
    row = (tl.load(tile + _ROW) + member).to(tl.int64)
    head = tl.load(first_heads + kv_head) + lane % GROUP
    live = (member < count) & (head < tl.load(first_heads + kv_head + 1))
    position = tl.load(positions + row, member < count, -1)
    channel = tl.arange(0, BLOCK_SIZE)[None, :]
    inside = channel < SIZE
    at = row * HEADS + head
    q = tl.load(queries + at[:, None] * SIZE + channel, live[:, None] & inside, 0.0)

    earliest = tl.min(tl.where(member < count, position, _FAR))
    start = tl.maximum(tl.load(tile + _START), earliest - window + 1)
    end = tl.minimum(tl.load(tile + _END), tl.max(position) + 1)
    stride = tl.num_programs(2) * BLOCK_KEYS
    share = (tl.maximum(end - start, 0) + stride - 1) // stride * BLOCK_KEYS
    start += split * share
    end = tl.minimum(end, start + share)

    table = pages + tl.load(tile + _TABLE)
    peak = tl.full((BLOCK_LANES,), _FLOOR, tl.float32)
    total = tl.full((BLOCK_LANES,), 0.0, tl.float32)
    context = tl.full((BLOCK_LANES, BLOCK_SIZE), 0.0, tl.float32)
    for first_key in runtime_range(start, end, BLOCK_KEYS):
        key = first_key + tl.arange(0, BLOCK_KEYS)
        written = key < end  # the rest of a page may hold anything, NaN included
        page = tl.load(table + key // PAGE, written, 0)
        source = memory + key_offset(page, kv_head, key, KV_HEADS, SIZE)[:, None] + channel
        k = tl.load(source, written[:, None] & inside, 0.0)
        v = tl.load(source + KV_HEADS * PAGE * SIZE, written[:, None] & inside, 0.0)
        scores = dot(q, tl.trans(k), tl.full((BLOCK_LANES, BLOCK_KEYS), 0.0, tl.float32))
        distance = position[:, None] - key[None, :]
        seen = written[None, :] & (distance >= 0) & (distance < window)
        scores = tl.where(seen, scores * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        fade = tl.exp2(peak - higher)
        p = tl.exp2(scores - higher[:, None])
        total = total * fade + tl.sum(p, 1)
        context = dot(p.to(v.dtype), v, context * fade[:, None])
        peak = higher

    total = tl.where(total == 0, 1.0, total)
    if weights is not None:
        part = (tl.load(tile + _PART) + member).to(tl.int64)
        at = (part * HEADS + head) * slots + first_slot + split
        tl.store(weights + at, peak + tl.log2(total), live)
    tl.store(out + at[:, None] * SIZE + channel, context / total[:, None], live[:, None] & inside)


@triton.jit(do_not_specialize=["count", "own_slots", "slots"])
def merge_kernel(
    parts: tl.tensor,
    weights: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,  # decoded rows * HEADS
    own_slots: tl.tensor,  # the slots after these were written only for rows that share
    slots: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_LANES: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    lane = tl.program_id(0) * BLOCK_LANES + tl.arange(0, BLOCK_LANES)[:, None]
    live = lane < count
    tile = tiles + lane // HEADS * _FIELDS
    slot = tl.arange(0, BLOCK_SLOTS)[None, :]
    written = live & (slot < tl.where(tl.load(tile + _START, live, 0) > 0, slots, own_slots))
    at = lane.to(tl.int64) * slots + slot
    weight = tl.load(weights + at, written, _FLOOR)
    weight = tl.exp2(weight - tl.max(weight, 1, keep_dims=True))
    channel = tl.arange(0, BLOCK_SIZE)[None, :]
    inside = channel < SIZE
    source = parts + at[:, :, None] * SIZE + channel[:, None, :]
    contexts = tl.load(source, written[:, :, None] & inside[:, None, :], 0.0)
    context = tl.sum(contexts * weight[:, :, None], 1) / tl.sum(weight, 1, keep_dims=True)
    row = tl.load(tile + _ROW, live, 0).to(tl.int64)
    tl.store(out + (row * HEADS + lane % HEADS) * SIZE + channel, context, live & inside)


def attend(
    batch: DeviceBatch, queries: Tensor, spec: Attention, dtype: torch.dtype, programs: int
) -> Tensor:
    """[rows, heads * head size]. Contexts are split until about `programs` run at once."""
    step, (_, heads, size), kv_heads = batch.step, queries.shape, spec.kv_heads
    first_heads, group = _head_groups(spec.kv_of_head, queries.device)
    block_size = max(16, triton.next_power_of_2(size))
    # fp32 products run without tensor cores, from registers.
    widest = 16 if queries.dtype == torch.float32 else 64
    block_keys = max(16, min(widest, _TILE_BYTES // (block_size * queries.element_size())))
    out = torch.empty_like(queries, dtype=dtype)

    def launch(
        tiles: Tensor, rows: int, splits: int, target: Tensor, weights: Tensor | None, slot: int
    ) -> None:
        if not len(tiles):
            return
        lanes = max(16, min(block_keys, triton.next_power_of_2(rows * group)))
        blocks = triton.cdiv(rows * group, lanes)
        attention_kernel[len(tiles) // fields.FIELDS * blocks, kv_heads, splits](
            *(queries, batch.kv_memory[spec.layer], step.positions, step.pages, first_heads),
            *(tiles, target, weights, slot, 0 if weights is None else weights.shape[1]),
            *(spec.scale * math.log2(math.e), min(spec.window or _FAR.value, _FAR.value)),
            *(heads, kv_heads, group, size, blocks, lanes, block_keys, block_size),
            num_stages=3 if block_size <= 256 else 1,
        )

    def splits_for(tiles: Tensor) -> int:
        jobs = len(tiles) // fields.FIELDS * kv_heads
        return jobs and max(1, min(_MOST_SPLITS, programs // jobs))

    launch(step.prefill, fields.TILE_ROWS, 1, out, None, 0)
    own, shared = splits_for(step.decode), splits_for(step.shared)
    slots = own + shared
    if slots == 1:
        launch(step.decode, 1, 1, out, None, 0)
    elif slots:
        count = len(step.decode) // fields.FIELDS * heads
        parts = out.new_empty(count, slots, size, dtype=torch.float32)
        weights = parts.new_empty(count, slots)
        launch(step.decode, 1, own, parts, weights, 0)
        launch(step.shared, fields.TILE_ROWS, shared, parts, weights, own)
        block_slots = triton.next_power_of_2(slots)
        lanes = max(1, _MERGE_BLOCK // (block_slots * block_size))
        merge_kernel[(triton.cdiv(count, lanes),)](
            *(parts, weights, step.decode, out, count, own, slots),
            *(heads, size, lanes, block_slots, block_size),
        )
    return out.flatten(1)


@cache  # never freed, because captured graphs keep the address
def _head_groups(kv_of_head: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    firsts = [bisect_left(kv_of_head, head) for head in range(kv_of_head[-1] + 2)]
    group = max(map(kv_of_head.count, kv_of_head))
    return torch.tensor(firsts, dtype=torch.int32, device=device), group
