"""The largest of many scores, with ties to the lowest index, as an unsorted radix select.

A score and its index are packed into one positive int64 key, so that all keys differ. A list of
keys may end in zeros, which stand for no entry.
"""

import triton
import triton.language as tl
from torch import Tensor

_LAST_INDEX = tl.constexpr(0x7FFFFFFF)
_SHORT_CHUNK, _CHUNK = 1024, 8192  # keys that one program holds in registers


@triton.jit
def pack(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    score = tl.where(score == score, score, -float("inf"))
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)  # -0 ties with 0
    ordered = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) + 0x80000000
    return ordered << 31 | (_LAST_INDEX - index)


@triton.jit
def unpack(key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The score and the index. No entry gives -inf and 0."""
    ordered = ((key >> 31) - 0x80000000).to(tl.int32)
    score = (ordered ^ (ordered >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    index = _LAST_INDEX - (key & _LAST_INDEX).to(tl.int32)
    return tl.where(key == 0, -float("inf"), score), tl.where(key == 0, 0, index)


@triton.jit(do_not_specialize=["length", "count"])
def select_kernel(
    keys: tl.tensor,  # [lists, length]
    out: tl.tensor,  # [lists, chunks, count]
    length: tl.tensor,
    count: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    number, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at = chunk * CHUNK + tl.arange(0, CHUNK)
    key = tl.load(keys + number * length + at, at < length, 0)
    # The threshold is found bit by bit, until exactly `count` keys reach it.
    threshold, bit = tl.full((), 0, tl.int64), tl.full((), 1 << 62, tl.int64)
    while bit > 0:
        reaching = tl.sum((key >= threshold + bit).to(tl.int32))
        threshold += tl.where(reaching >= count, bit, 0)
        bit = tl.where(reaching == count, 0, bit >> 1)
    kept = key >= threshold
    slot = tl.cumsum(kept.to(tl.int32)) - 1
    tl.store(out + (number * tl.num_programs(1) + chunk) * count + slot, key, kept & (slot < count))


def largest(keys: Tensor, count: int) -> Tensor:
    """The `count` largest of each row of keys, in any order; all of them if they are fewer."""
    while (length := keys.shape[1]) > count:
        if count > _CHUNK // 4:  # a round would shorten the lists too little
            return keys.topk(count).values
        chunk = _SHORT_CHUNK if length <= _SHORT_CHUNK else _CHUNK
        grid = len(keys), triton.cdiv(length, chunk)
        out = keys.new_empty(len(keys), grid[1] * count)
        select_kernel[grid](keys, out, length, count, chunk, num_warps=min(16, chunk // 256))
        keys = out
    return keys
