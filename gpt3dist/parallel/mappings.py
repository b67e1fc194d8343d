"""Differentiable collectives: the backward pass of each is its dual.

A tensor is either whole, with the same values and gradient on every rank, or split.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt3dist.ops.interface import Group

_Map = Callable[[Tensor], Tensor]


def copy_to_ranks(x: Tensor, group: Group) -> Tensor:
    """A whole tensor that each rank is about to use in its own way, so its gradients are summed."""
    return _dual(x, group, _same, lambda grad: _sum(grad, group))


def reduce_from_ranks(x: Tensor, group: Group) -> Tensor:
    return _dual(x, group, lambda x: _sum(x, group), _same)


def scatter_to_ranks(x: Tensor, group: Group, sizes: Sequence[int], dim: int) -> Tensor:
    return _dual(
        x, group, lambda x: _own(x, group, sizes, dim), lambda g: group.all_gather(g, sizes, dim)
    )


def gather_from_ranks(x: Tensor, group: Group, sizes: Sequence[int], dim: int) -> Tensor:
    return _dual(
        x, group, lambda x: group.all_gather(x, sizes, dim), lambda g: _own(g, group, sizes, dim)
    )


def column_parallel_linear(
    x: Tensor, weight: Tensor, group: Group, rows: Sequence[int] | None
) -> Tensor:
    """Under sequence parallelism rank r holds `rows[r]` rows of `x`. They are all-gathered for
    the matmul, and only this rank's are kept for the backward pass."""
    x = x.to(weight.dtype)
    if rows is None:
        return F.linear(copy_to_ranks(x, group), weight)
    return _GatheredLinear.apply(x, weight, group, rows)


def tie_copied_heads(qkv: Tensor, group: Group, span: range, total: int, parts: int) -> Tensor:
    """Every copy of a key or value head gets the sum of the copies' gradients.

    `qkv` ends with rows `span` of `total` in each of `parts` tensors: the keys', then the values'.
    """

    def backward(grad: Tensor) -> Tensor:
        queries, own = grad.tensor_split([len(grad) - parts * len(span)])
        whole = grad.new_zeros(parts, total, *grad.shape[1:])
        whole[:, span.start : span.stop] = own.unflatten(0, (parts, len(span)))
        return torch.cat([queries, *_sum(whole, group)[:, span.start : span.stop]])

    return _dual(qkv, group, _same, backward)


def exchange(number: int, group: Group, device: torch.device) -> list[int]:
    """Every rank's `number`."""
    return group.all_gather(torch.tensor([number], device=device), [1] * group.size, 0).tolist()


def _dual(x: Tensor, group: Group, forward: _Map, backward: _Map) -> Tensor:
    return x if group.size == 1 else _Dual.apply(x, forward, backward)


def _same(x: Tensor) -> Tensor:
    return x


def _sum(x: Tensor, group: Group) -> Tensor:
    total = x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
    group.all_reduce(total)
    return total.to(x.dtype)


def _own(x: Tensor, group: Group, sizes: Sequence[int], dim: int) -> Tensor:
    """A copy, since a view would keep the whole tensor alive."""
    return x.narrow(dim, sum(sizes[: group.rank]), sizes[group.rank]).clone()


class _Dual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Map, backward: _Map) -> Tensor:
        ctx.dual = backward
        return forward(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.dual(grad), None, None


class _GatheredLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, group: Group, sizes: Sequence[int]) -> Tensor:
        ctx.group, ctx.sizes = group, sizes
        ctx.save_for_backward(x, weight)
        return F.linear(group.all_gather(x, sizes, 0), weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        x, weight = (saved.to(grad.dtype) for saved in ctx.saved_tensors)  # as autocast did
        x_grad = weight_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _own(_sum(grad @ weight, ctx.group), ctx.group, ctx.sizes, 0)
        if ctx.needs_input_grad[1]:
            whole = ctx.group.all_gather(x, ctx.sizes, 0)
            weight_grad = grad.flatten(0, -2).T @ whole.flatten(0, -2)
        return x_grad, weight_grad, None, None
