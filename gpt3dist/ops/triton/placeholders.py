"""Overlap scheduling: filling in a step's tokens and pages before the host has seen them."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.reference.transfer import upload
from gpt3dist.ops.selection import Survivors
from gpt3dist.ops.triton.language import runtime_range

_BLOCK = 256


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def survivors_kernel(
    parents: tl.tensor,  # of the candidates: the place within the group
    tokens: tl.tensor,
    groups: tl.tensor,  # [groups, 7]: the values that are loaded first
    lists: tl.tensor,  # each group's end ids, then its beams' pages
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    group = groups + 7 * tl.program_id(0)
    first, slots = tl.load(group), tl.load(group + 2)
    end = first + tl.load(group + 1)
    end_ids, pages, columns = tl.load(group + 3), tl.load(group + 4), tl.load(group + 5)
    out += tl.load(group + 6)
    taken = slots * 0
    for start in runtime_range(first, end, BLOCK):
        place = start + tl.arange(0, BLOCK)
        goes = place < end
        token, parent = tl.load(tokens + place, goes, -1), tl.load(parents + place, goes, 0)
        goes = token >= 0
        for index in runtime_range(end_ids, pages, 1):
            goes = goes & (token != tl.load(lists + index))
        slot = taken + tl.cumsum(goes.to(tl.int32)) - 1
        taken += tl.sum(goes.to(tl.int32))
        goes = goes & (slot < slots)
        words = out + slot * (1 + columns)
        tl.store(words, token, goes)
        for column in runtime_range(slots * 0, columns, 1):
            page = tl.load(lists + pages + parent * columns + column, goes)
            tl.store(words + 1 + column, page, goes)


@triton.jit(do_not_specialize=["count", "known"])
def fill_kernel(
    words: tl.tensor, resolved: tl.tensor, count: tl.tensor, known: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    word = tl.load(words + at, at < count, 0)
    placeholder = (word < 0) & (word >= -known)  # the gaps between arrays may hold anything
    # A failed choice is negative. Its row is ignored, but must still be a valid one.
    value = tl.maximum(tl.load(resolved - 1 - word, placeholder, 0), 0)
    tl.store(words + at, value, placeholder)


def find_survivors(fields: Tensor, spans: np.ndarray, survivors: Sequence[Survivors]) -> Tensor:
    """The placeholders' values. `fields` is [4, n] of Candidates, and `spans` is [groups, 2]: each
    group's first column and its count."""
    lists: list[np.ndarray] = []
    groups, listed, words = [], 0, 0
    for group, slots, end_ids, pages in survivors:
        groups.append((*spans[group], slots, listed, listed + len(end_ids), pages.shape[1], words))
        lists += end_ids, pages.ravel()
        listed, words = listed + len(end_ids) + pages.size, words + slots * (1 + pages.shape[1])
    inputs = upload((np.array(groups), np.concatenate([*lists, [0]])), fields.device)  # never empty
    out = torch.zeros(words, dtype=torch.int32, device=fields.device)
    survivors_kernel[(len(survivors),)](fields[0], fields[1], *inputs, out, _BLOCK, num_warps=8)
    return out


def fill_in(words: Tensor, count: int, resolved: Tensor) -> None:
    """Replace each placeholder among the first `count` words."""
    fill_kernel[(triton.cdiv(count, _BLOCK),)](words, resolved, count, len(resolved), _BLOCK)
