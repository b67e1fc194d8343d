"""Gumbel-max sampling with top-k, top-p and min-p, in two launches and with no sort.

Top-p keeps a prefix of the sorted ids. If the winner among all ids is in that prefix, it is the
winner of the prefix too. If not, the prefix lies wholly ahead of it, and the draw is repeated,
with the same noise, among the ids that do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.selection import NONE_LEFT, NOT_FINITE
from gpt3dist.ops.triton.summary import (
    IDS,
    INF,
    KEY,
    MIN_P,
    RECORD_WORDS,
    ROW,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    Summary,
    load_float,
    normalizer,
    summary_arguments,
)

_NONE_LEFT, _NOT_FINITE = tl.constexpr(NONE_LEFT), tl.constexpr(NOT_FINITE)
_CHUNK = 2048  # ids of one program in the first round, which spreads over the GPU
_BLOCK = 4096  # ids that the one program of later rounds holds at a time


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def noise(low: tl.tensor, high: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The reference's noise in fp32. Small values win, so they get a series, not 1 - u."""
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
def _sharpness(record: tl.tensor) -> tl.tensor:
    """1 / temperature. A GPU may flush a denormal temperature to zero."""
    return 1 / tl.maximum(load_float(record + TEMPERATURE), 1e-30)


@triton.jit
def _ratios(record: tl.tensor, weight: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The largest wins. `weight` is the probability over the likeliest token's."""
    ratio = weight / noise(tl.load(record + KEY), tl.load(record + KEY + 1), ids)
    return tl.where(weight >= load_float(record + MIN_P), ratio, 0.0)


@triton.jit(do_not_specialize=["most_k"])
def first_round_kernel(
    values: tl.tensor,  # the logits, or one row a record after the logits processors
    maxima: tl.tensor,  # of `values`
    records: tl.tensor,
    chunks: tl.tensor,  # fp32 [records, 3, chunks]: the best ratio, its id's bits, and the mass
    PROCESSED: tl.constexpr,
    largest: tl.tensor,  # [rows of `values`, most_k], falling; None without top-k
    most_k: tl.tensor,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_BLOCKS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    record = records + number * RECORD_WORDS
    if load_float(record + TEMPERATURE) == 0:
        return
    row = number if PROCESSED else tl.load(record + ROW).to(tl.int64)
    block, ids = tl.arange(0, BLOCK_BLOCKS), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(values + row * STRIDE + ids, ids < VOCABULARY, -INF)
    peak = tl.max(tl.load(maxima + row * BLOCKS + block, block < BLOCKS, -INF))
    weight = tl.exp((x - peak) * _sharpness(record))
    if largest is not None:  # later rounds only narrow the choice, so top-k applies here alone
        k = tl.load(record + TOP_K)
        least = tl.load(largest + row * most_k + k - 1, (k > 0) & (k <= most_k), -INF)
        weight = tl.where(x >= least, weight, 0.0)
    ratio = _ratios(record, weight, ids)
    best = tl.max(ratio)
    token = tl.min(tl.where(ratio == best, ids, VOCABULARY - 1))
    chunks += number * 3 * tl.num_programs(1) + tl.program_id(1)
    tl.store(chunks, best)
    tl.store(chunks + tl.num_programs(1), token.to(tl.float32, bitcast=True))
    tl.store(chunks + 2 * tl.num_programs(1), tl.sum(weight))


@triton.jit
def sample_kernel(
    logits: tl.tensor,  # this and the next six are `summary_arguments`
    logit_maxima: tl.tensor,
    sums: tl.tensor,
    VOCABULARY: tl.constexpr,
    LOGIT_STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_BLOCKS: tl.constexpr,
    values: tl.tensor,  # this and the next four are as in the first round
    maxima: tl.tensor,
    records: tl.tensor,
    chunks: tl.tensor,
    PROCESSED: tl.constexpr,
    STRIDE: tl.constexpr,
    out: tl.tensor,  # int32 [2, records]: tokens, and the bits of their log-probabilities
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    record = records + number * RECORD_WORDS
    logit_row = tl.load(record + ROW).to(tl.int64)
    row = number if PROCESSED else logit_row
    values += row * STRIDE
    logit_peak, log_sum = normalizer(logit_maxima, sums, logit_row, BLOCKS, BLOCK_BLOCKS)
    block = tl.arange(0, BLOCK_BLOCKS)
    peaks = tl.load(maxima + row * BLOCKS + block, block < BLOCKS, -INF)
    peak = tl.max(peaks)
    if (load_float(record + TEMPERATURE) > 0) & (tl.abs(peak) < INF) & (log_sum == log_sum):
        chunk = tl.arange(0, BLOCK_CHUNKS)
        chunks += number * 3 * CHUNKS
        bests = tl.load(chunks + chunk, chunk < CHUNKS, -1.0)
        winners = tl.load(chunks + CHUNKS + chunk, chunk < CHUNKS).to(tl.int32, bitcast=True)
        mass = tl.sum(tl.load(chunks + 2 * CHUNKS + chunk, chunk < CHUNKS, 0.0))
        token = tl.min(tl.where(bests == tl.max(bests), winners, VOCABULARY - 1))
        sharpness, top_p, lane = _sharpness(record), load_float(record + TOP_P), tl.arange(0, BLOCK)
        doubtful = top_p < 1
        while doubtful:
            value = tl.load(values + token)
            before = tl.full((BLOCK,), 0.0, tl.float32)
            for first in tl.range(0, VOCABULARY, BLOCK, loop_unroll_factor=4):
                ids = first + lane
                x = tl.load(values + ids, ids < VOCABULARY, -INF)
                weight = tl.exp((x - peak) * sharpness)
                before += tl.where(_ahead(x, ids, value, token), weight, 0.0)
            ahead = tl.sum(before)
            doubtful = (ahead > 0) & (ahead >= top_p * mass)
            if doubtful:
                best = tl.full((BLOCK,), 0.0, tl.float32)
                best_ids = tl.full((BLOCK,), 0, tl.int32)
                for first in range(0, VOCABULARY, BLOCK):
                    ids = first + lane
                    x = tl.load(values + ids, ids < VOCABULARY, -INF)
                    ratio = _ratios(record, tl.exp((x - peak) * sharpness), ids)
                    ratio = tl.where(_ahead(x, ids, value, token), ratio, 0.0)
                    best_ids = tl.where(ratio > best, ids, best_ids)
                    best = tl.maximum(best, ratio)
                token = tl.min(tl.where(best == tl.max(best), best_ids, VOCABULARY - 1))
                doubtful = tl.max(best) > 0  # ends the loop whatever the row holds
    else:
        near = tl.min(tl.where(peaks == peak, block, BLOCKS)) * IDS + tl.arange(0, IDS)
        is_peak = tl.load(values + near, near < VOCABULARY, -INF) == peak
        token = tl.min(tl.where(is_peak, near, VOCABULARY - 1))
    logit = tl.load(logits + logit_row * LOGIT_STRIDE + tl.where(peak == -INF, 0, token))
    token = tl.where(log_sum != log_sum, _NOT_FINITE, tl.where(peak == -INF, _NONE_LEFT, token))
    tl.store(out + number, token)
    logprob = logit - logit_peak - log_sum
    tl.store(out + tl.num_programs(0) + number, logprob.to(tl.int32, bitcast=True))


def sample(
    summary: Summary, processed: Summary | None, records: Tensor, most_k: int, greedy: bool
) -> Tensor:
    """int32 [2, records]: each record's token, and the bits of its log-probability.

    `records` are sampling records as words, and `most_k` is the largest top-k that excludes an id.
    """
    count, (values, maxima, _) = len(records) // RECORD_WORDS.value, processed or summary
    (_, vocabulary), blocks = values.shape, maxima.shape[1]
    largest = values.topk(most_k).values if most_k else None
    parts = triton.cdiv(vocabulary, _CHUNK)
    chunks, out = values.new_empty(count, 3, parts), records.new_empty(2, count, dtype=torch.int32)
    shared = values, maxima, records, chunks, processed is not None
    if not greedy:
        first_round_kernel[count, parts](
            *(*shared, largest, most_k, vocabulary, values.stride(0), blocks),
            *(triton.next_power_of_2(blocks), _CHUNK),
        )
    block = min(_BLOCK, triton.next_power_of_2(vocabulary))
    sample_kernel[(count,)](
        *(*summary_arguments(summary), *shared, values.stride(0), out),
        *(parts, triton.next_power_of_2(parts), block),
        num_warps=max(1, block // 256),
    )
    return out
