"""The two passes over the vocabulary: a summary of each block of logits, and a draw."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.selection import NONE_LEFT

BLOCK_IDS = 128  # ids that share an entry of a summary
_IDS = tl.constexpr(BLOCK_IDS)
_NONE_LEFT = tl.constexpr(NONE_LEFT)
_INF = tl.constexpr(float("inf"))
_BLOCK = 4096  # ids that a program holds at a time


class Summary(NamedTuple):
    maxima: Tensor  # [rows, blocks]
    sums: Tensor  # [rows, blocks] of exp(logit - maximum); NaN where a logit is not finite


@triton.jit
def summary_kernel(
    values: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCK_BLOCKS + tl.arange(0, BLOCK_BLOCKS)
    ids = block[:, None] * _IDS + tl.arange(0, _IDS)[None, :]
    x = tl.load(values + row * VOCABULARY + ids, ids < VOCABULARY, -_INF)
    finite = tl.abs(x) < _INF
    peak = tl.max(x, 1)
    terms = tl.where(finite, tl.exp(x - tl.maximum(peak, -3e38)[:, None]), float("nan"))
    total = tl.sum(tl.where(ids < VOCABULARY, terms, 0.0), 1)
    tl.store(maxima + row * BLOCKS + block, peak, block < BLOCKS)
    tl.store(sums + row * BLOCKS + block, total, block < BLOCKS)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def noise(low: tl.tensor, high: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The reference's noise in fp32. Small values win draws, so they get a series, not 1 - u."""
    x = _mix(_mix(ids.to(tl.uint32) + low.to(tl.uint32)) + high.to(tl.uint32))
    u = (x.to(tl.float32) + 0.5) * 2.3283064365386963e-10
    rest = ((x ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.3283064365386963e-10
    series = u * (1 + u * (0.5 + u * (1 / 3 + u * (0.25 + u * 0.2))))
    return tl.where(u < 0.03125, series, -tl.log(rest))


@triton.jit
def _ahead(x: tl.tensor, ids: tl.tensor, value: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Whether each id would be sorted before `token`."""
    return (x > value) | ((x == value) & (ids < token))


@triton.jit
def draw_kernel(
    values: tl.tensor,  # [any, VOCABULARY], edited
    maxima: tl.tensor,  # of `values`
    rows: tl.tensor,  # in `values`; this and the next five have one entry a draw
    keys: tl.tensor,  # low and high words
    temperatures: tl.tensor,
    floors: tl.tensor,  # the k-th largest value, for top-k
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Top-p needs no sort: it keeps a prefix of the sorted ids.

    If the winner among all ids is in that prefix, it is the winner of the prefix too. If not,
    the prefix lies wholly ahead of it, and the race is run again among the ids that do.
    """
    draw = tl.program_id(0)
    row = tl.load(rows + draw).to(tl.int64)
    values += row * VOCABULARY
    block = tl.arange(0, BLOCK_BLOCKS)
    peaks = tl.load(maxima + row * BLOCKS + block, block < BLOCKS, -_INF)
    peak = tl.max(peaks)
    near = tl.min(tl.where(peaks == peak, block, BLOCKS)) * _IDS + tl.arange(0, _IDS)
    is_peak = tl.load(values + near, near < VOCABULARY, -_INF) == peak
    token = tl.min(tl.where(is_peak, near, VOCABULARY - 1))

    temperature, top_p = tl.load(temperatures + draw), tl.load(top_ps + draw)
    low, high, min_p = (
        tl.load(keys + 2 * draw),
        tl.load(keys + 2 * draw + 1),
        tl.load(min_ps + draw),
    )
    floor = -_INF if floors is None else tl.load(floors + draw)
    racing = (temperature > 0) & (tl.abs(peak) < _INF)
    temperature = tl.maximum(temperature, 1e-30)  # a GPU may flush a denormal to zero
    lane = tl.arange(0, BLOCK)
    last_value, last = tl.full((), -_INF, tl.float32), tl.full((), 0, tl.int32)
    while racing:
        mass = tl.full((BLOCK,), 0.0, tl.float32)
        best = tl.full((BLOCK,), 0.0, tl.float32)
        best_ids = tl.full((BLOCK,), 0, tl.int32)
        for first in range(0, VOCABULARY, BLOCK):
            ids = first + lane
            x = tl.load(values + ids, ids < VOCABULARY, -_INF)
            weight = tl.where(x >= floor, tl.exp((x - peak) / temperature), 0.0)
            mass += weight
            eligible = (weight >= min_p) & _ahead(x, ids, last_value, last)
            ratio = tl.where(eligible, weight / noise(low, high, ids), 0.0)
            best_ids = tl.where(ratio > best, ids, best_ids)
            best = tl.maximum(best, ratio)
        token = tl.min(tl.where(best == tl.max(best), best_ids, VOCABULARY - 1))
        last_value, last = tl.load(values + token), token
        racing = top_p < 1
        if racing:
            before = tl.full((BLOCK,), 0.0, tl.float32)
            for first in range(0, VOCABULARY, BLOCK):
                ids = first + lane
                x = tl.load(values + ids, ids < VOCABULARY, -_INF)
                weight = tl.exp((x - peak) / temperature)
                before += tl.where(_ahead(x, ids, last_value, last), weight, 0.0)
            ahead = tl.sum(before)
            # The last term ends the loop whatever the row holds: each round needs a real winner.
            racing = (ahead > 0) & (ahead >= top_p * tl.sum(mass)) & (tl.max(best) > 0)
    tl.store(tokens + draw, tl.where(peak == -_INF, _NONE_LEFT, token))


def summarize(values: Tensor) -> Summary:
    rows, vocabulary = values.shape
    blocks, at_once = triton.cdiv(vocabulary, BLOCK_IDS), _BLOCK // BLOCK_IDS
    summary = Summary(values.new_empty(rows, blocks), values.new_empty(rows, blocks))
    summary_kernel[rows, triton.cdiv(blocks, at_once)](
        values, *summary, vocabulary, blocks, at_once
    )
    return summary


def draw(
    values: Tensor,
    maxima: Tensor,
    rows: Tensor,
    keys: Tensor,
    temperatures: Tensor,
    floors: Tensor | None,
    top_ps: Tensor,
    min_ps: Tensor,
) -> Tensor:
    """A token for each of `rows`, or NONE_LEFT. It is some valid id if the row is not finite."""
    vocabulary, blocks = values.shape[1], maxima.shape[1]
    tokens = torch.empty_like(rows)
    draw_kernel[(len(rows),)](
        *(values, maxima, rows, keys, temperatures, floors, top_ps, min_ps, tokens),
        *(vocabulary, blocks, triton.next_power_of_2(blocks), _BLOCK),
        num_warps=16,
    )
    return tokens
