"""Cross-entropy over a vocabulary that stays split."""

import torch
from torch import Tensor

from gpt3dist.parallel.group import GroupLike, as_group
from gpt3dist.parallel.mappings import exchange, gather_from_ranks

IGNORED = -100  # the label of a position without a loss, as in torch


def vocab_parallel_cross_entropy(
    logits: Tensor, target: Tensor, tp_group: GroupLike = None
) -> Tensor:
    """The fp32 loss of each target id, from this rank's logits [*target.shape, its ids].

    Ranks hold consecutive ids, in any amounts, and exchange two numbers a position.
    """
    group = as_group(tp_group)
    if target.shape != logits.shape[:-1]:
        raise ValueError(
            f"labels of shape {list(target.shape)} do not fit logits of shape {list(logits.shape)}"
        )
    logits, width, counted = logits.float(), logits.shape[-1], target != IGNORED
    widths = exchange(width, group, logits.device)
    wrong = target[counted & ((target < 0) | (target >= sum(widths)))]
    if len(wrong):
        raise ValueError(
            f"label {int(wrong[0])} is outside the vocabulary of {sum(widths)} ids; "
            f"use {IGNORED} for a position without a loss"
        )
    ids = target.long() - sum(widths[: group.rank])
    held = (ids >= 0) & (ids < width)
    picked = logits.gather(-1, (ids * held)[..., None])[..., 0] if width else logits.sum(-1)
    own = torch.stack([logits.logsumexp(-1), picked.where(held, 0)])
    every = gather_from_ranks(own[None], group, [1] * group.size, 0)  # [ranks, 2, ...]
    return (every[:, 0].logsumexp(0) - every[:, 1].sum(0)).where(counted, 0)
