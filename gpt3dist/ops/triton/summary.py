"""One pass over a step's logits, inside its graph, from which sampling and beam search start."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.selection import SAMPLING_RECORD

BLOCK_IDS = 128  # token ids that share an entry of a summary
IDS = tl.constexpr(BLOCK_IDS)
INF = tl.constexpr(float("inf"))
_BLOCK_BLOCKS = 32

# Kernels read sampling records as 32-bit words.
RECORD_WORDS = tl.constexpr(SAMPLING_RECORD.itemsize // 4)
KEY, ROW, TEMPERATURE, TOP_K, TOP_P, MIN_P, SCORE = (
    tl.constexpr(SAMPLING_RECORD.fields[name][1] // 4)  # type: ignore[index]
    for name in ("key", "row", "temperature", "top_k", "top_p", "min_p", "score")
)


class Summary(NamedTuple):
    logits: Tensor  # [rows, vocabulary]; rows may be further apart than that
    maxima: Tensor  # [rows, blocks]
    sums: Tensor  # [rows, blocks] of exp(logit - maximum); NaN where a logit is not finite


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def normalizer(
    maxima: tl.tensor, sums: tl.tensor, row: tl.tensor, BLOCKS: tl.constexpr, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A row's maximum, and log(sum(exp(logit - maximum))), or NaN if the row is not finite."""
    block = tl.arange(0, SIZE)
    peaks = tl.load(maxima + row * BLOCKS + block, block < BLOCKS, -INF)
    terms = tl.load(sums + row * BLOCKS + block, block < BLOCKS, 0.0)
    peak = tl.max(peaks)
    return peak, tl.log(tl.sum(terms * tl.exp(peaks - peak)))


@triton.jit
def summary_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1) * BLOCK_BLOCKS + tl.arange(0, BLOCK_BLOCKS)
    ids = block[:, None] * IDS + tl.arange(0, IDS)[None, :]
    x = tl.load(logits + row * STRIDE + ids, ids < VOCABULARY, -INF)
    peak = tl.max(x, 1)
    terms = tl.where(tl.abs(x) < INF, tl.exp(x - tl.maximum(peak, -3e38)[:, None]), float("nan"))
    total = tl.sum(tl.where(ids < VOCABULARY, terms, 0.0), 1)
    tl.store(maxima + row * BLOCKS + block, peak, block < BLOCKS)
    tl.store(sums + row * BLOCKS + block, total, block < BLOCKS)


@triton.jit
def logprobs_kernel(
    logits: tl.tensor,  # this and the next six are `summary_arguments`
    maxima: tl.tensor,
    sums: tl.tensor,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_BLOCKS: tl.constexpr,
    rows: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
) -> None:
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    peak, log_sum = normalizer(maxima, sums, row, BLOCKS, BLOCK_BLOCKS)
    logit = tl.load(logits + row * STRIDE + tl.load(tokens + tl.program_id(0)))
    tl.store(out + tl.program_id(0), logit - peak - log_sum)


def summarize(logits: Tensor) -> Summary:
    rows, vocabulary = logits.shape
    blocks = triton.cdiv(vocabulary, BLOCK_IDS)
    summary = Summary(logits, logits.new_empty(rows, blocks), logits.new_empty(rows, blocks))
    if logits.numel():
        summary_kernel[rows, triton.cdiv(blocks, _BLOCK_BLOCKS)](
            *summary, vocabulary, logits.stride(0), blocks, _BLOCK_BLOCKS
        )
    return summary


def summary_arguments(summary: Summary) -> tuple[object, ...]:
    logits, blocks = summary.logits, summary.maxima.shape[1]
    return *summary, logits.shape[1], logits.stride(0), blocks, triton.next_power_of_2(blocks)


def logprobs(summary: Summary, rows: Tensor, tokens: Tensor) -> Tensor:
    out = torch.empty_like(rows, dtype=torch.float32)
    logprobs_kernel[(len(rows),)](*summary_arguments(summary), rows, tokens, out)
    return out
