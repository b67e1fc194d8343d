"""Each beam search's best continuations, without reading most logits a second time.

A search's best `count` candidates lie in the `count` blocks of ids with the best maxima. So those
blocks are selected first, then the candidates within them, which are then sorted.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.selection import NONE_LEFT, NOT_FINITE
from gpt3dist.ops.triton.language import runtime_range
from gpt3dist.ops.triton.summary import (
    BLOCK_IDS,
    IDS,
    INF,
    RECORD_WORDS,
    ROW,
    SCORE,
    Summary,
    load_float,
    normalizer,
    summary_arguments,
)
from gpt3dist.ops.triton.top_k import largest, pack, unpack

_NONE_LEFT, _NOT_FINITE = tl.constexpr(NONE_LEFT), tl.constexpr(NOT_FINITE)
_SEARCH_FIELDS = tl.constexpr(3)  # its first record, its first column of the result, and its count
_BLOCKS_AT_ONCE, _RANKED_AT_ONCE, _RIVALS_AT_ONCE = 8, 32, 128


@triton.jit
def _logprobs(
    logits: tl.tensor,
    records: tl.tensor,
    normalizers: tl.tensor,
    number: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    row = tl.load(records + number * RECORD_WORDS + ROW).to(tl.int64)
    logit = tl.load(logits + row * STRIDE + token, live, -INF)
    return logit - tl.load(normalizers + 2 * number) - tl.load(normalizers + 2 * number + 1)


@triton.jit
def block_keys_kernel(
    logits: tl.tensor,  # this and the next six are `summary_arguments`
    maxima: tl.tensor,
    sums: tl.tensor,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_BLOCKS: tl.constexpr,
    processed_maxima: tl.tensor,  # [records, BLOCKS], if there are logits processors
    records: tl.tensor,
    searches: tl.tensor,
    normalizers: tl.tensor,  # [records, 2], filled here
    keys: tl.tensor,  # [searches, beams * BLOCKS]
) -> None:
    search, beam = tl.program_id(0), tl.program_id(1)
    number = tl.load(searches + search * _SEARCH_FIELDS).to(tl.int64) + beam
    row = tl.load(records + number * RECORD_WORDS + ROW).to(tl.int64)
    peak, log_sum = normalizer(maxima, sums, row, BLOCKS, BLOCK_BLOCKS)
    tl.store(normalizers + 2 * number, peak)
    tl.store(normalizers + 2 * number + 1, log_sum)
    block = tl.arange(0, BLOCK_BLOCKS)
    if processed_maxima is None:
        best = tl.load(maxima + row * BLOCKS + block, block < BLOCKS) - peak - log_sum
    else:
        best = tl.load(processed_maxima + number * BLOCKS + block, block < BLOCKS)
    key = pack(best + load_float(records + number * RECORD_WORDS + SCORE), beam * BLOCKS + block)
    keys += (search.to(tl.int64) * tl.num_programs(1) + beam) * BLOCKS
    tl.store(keys + block, key, block < BLOCKS)


@triton.jit(do_not_specialize=["blocks"])
def token_keys_kernel(
    logits: tl.tensor,
    processed: tl.tensor,  # [records, VOCABULARY] log-probabilities, if there are logits processors
    records: tl.tensor,
    searches: tl.tensor,
    normalizers: tl.tensor,
    block_keys: tl.tensor,  # [searches, blocks]
    keys: tl.tensor,  # [searches, blocks * IDS]
    blocks: tl.tensor,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    search = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    _, index = unpack(tl.load(block_keys + search * blocks + place, place < blocks, 0))
    number = tl.load(searches + search * _SEARCH_FIELDS).to(tl.int64) + index // BLOCKS
    lane = tl.arange(0, IDS)[None, :]
    token = index % BLOCKS * IDS + lane
    if processed is None:
        x = _logprobs(logits, records, normalizers, number, token, token < VOCABULARY, STRIDE)
    else:
        x = tl.load(processed + number * VOCABULARY + token, token < VOCABULARY, -INF)
    key = pack(x + load_float(records + number * RECORD_WORDS + SCORE), index * IDS + lane)
    tl.store(keys + (search * blocks + place) * IDS + lane, key, place < blocks)


@triton.jit(do_not_specialize=["found", "beams", "columns"])
def candidates_kernel(
    logits: tl.tensor,
    records: tl.tensor,
    searches: tl.tensor,
    normalizers: tl.tensor,
    keys: tl.tensor,  # [searches, found]
    out: tl.tensor,  # int32 [4, columns]: the fields of Candidates
    found: tl.tensor,
    beams: tl.tensor,
    columns: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    RIVALS: tl.constexpr,
) -> None:
    search = searches + tl.program_id(0) * _SEARCH_FIELDS
    first_record, keys = tl.load(search).to(tl.int64), keys + tl.program_id(0).to(tl.int64) * found
    place, lane = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE), tl.arange(0, RIVALS)
    key = tl.load(keys + place, place < found, 0)
    better = tl.full((AT_ONCE, RIVALS), 0, tl.int32)
    for first in runtime_range(0, found, RIVALS):
        rival = tl.load(keys + first + lane, first + lane < found, 0)
        better += (rival[None, :] > key[:, None]).to(tl.int32)
    rank = tl.where(place < found, tl.sum(better, 1), place)
    log_sums = tl.full((RIVALS,), 0.0, tl.float32)
    for first in runtime_range(0, beams, RIVALS):
        beam = first + lane
        log_sums += tl.load(normalizers + 2 * (first_record + beam) + 1, beam < beams, 0.0)
    finite = tl.sum(log_sums) < INF

    score, index = unpack(key)
    real = tl.where(finite, score, -INF) > -INF
    parent, token = tl.where(real, index // (BLOCKS * IDS), 0), index % (BLOCKS * IDS)
    logprob = _logprobs(logits, records, normalizers, first_record + parent, token, real, STRIDE)
    out += tl.load(search + 1) + rank
    wanted = rank < tl.load(search + 2)
    tl.store(out, parent, wanted)
    missing = tl.where(finite, _NONE_LEFT, _NOT_FINITE)
    tl.store(out + columns, tl.where(real, token, missing), wanted)
    tl.store(out + 2 * columns, tl.where(real, score, -INF).to(tl.int32, bitcast=True), wanted)
    tl.store(out + 3 * columns, tl.where(real, logprob, -INF).to(tl.int32, bitcast=True), wanted)


def find_candidates(
    summary: Summary,
    processed: Summary | None,
    records: Tensor,
    searches: Tensor,
    beams: int,
    count: int,
    out: Tensor,
) -> None:
    """Fills the columns of `out` that belong to `searches`, each of which has `beams` records.

    `records` are sampling records as words, and `count` is the most that one of the searches wants.
    """
    logits, blocks, total = summary.logits, summary.maxima.shape[1], len(searches) // 3
    processed_logits, processed_maxima, _ = processed or (None, None, None)
    lists = records, searches, logits.new_empty(len(records) // RECORD_WORDS.value, 2)
    block_keys = logits.new_empty(total, beams * blocks, dtype=torch.int64)
    block_keys_kernel[total, beams](
        *summary_arguments(summary), processed_maxima, *lists, block_keys
    )
    block_keys = largest(block_keys, count)
    kept = block_keys.shape[1]
    keys = block_keys.new_empty(total, kept * BLOCK_IDS)
    token_keys_kernel[total, triton.cdiv(kept, _BLOCKS_AT_ONCE)](
        *(logits, processed_logits, *lists, block_keys, keys, kept),
        *(logits.shape[1], logits.stride(0), blocks, _BLOCKS_AT_ONCE),
    )
    keys = largest(keys, count)
    candidates_kernel[total, triton.cdiv(count, _RANKED_AT_ONCE)](
        *(logits, *lists, keys, out, keys.shape[1], beams, out.shape[1]),
        *(logits.stride(0), blocks, _RANKED_AT_ONCE, _RIVALS_AT_ONCE),
    )
