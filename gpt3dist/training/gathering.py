"""A torch model's parameters and gradients, seen as the canonical tensors of the whole model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpt3dist.model.layout import Shard
from gpt3dist.model.spec import Axis
from gpt3dist.ops.interface import Group


class _Piece(NamedTuple):
    """A rank's part of a canonical tensor. A replicated row counts on its first rank only."""

    name: str
    values: Tensor
    dim: int
    sizes: list[int]  # of every rank's piece along `dim`


def whole_tensors(
    model: nn.Module, shard: Shard, group: Group, *, gradients: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """Gather the weights, or their gradients, one by one. Every rank must run to the end."""
    for name, values, dim, sizes in _pieces(model, shard, gradients):
        yield name, group.all_gather(values, sizes, dim)


def gradient_norm(model: nn.Module, shard: Shard, group: Group) -> Tensor:
    squares = torch.zeros(1, dtype=torch.float32, device=next(model.parameters()).device)
    for piece in _pieces(model, shard, gradients=True):
        squares += torch.linalg.vector_norm(piece.values, dtype=torch.float32).square()
    group.all_reduce(squares)
    return squares[0].sqrt()


def _pieces(model: nn.Module, shard: Shard, gradients: bool) -> Iterator[_Piece]:
    owned_sizes = cache(partial(_owned_sizes, shard))
    for path, parameter in model.named_parameters():
        tensor = parameter.grad if gradients else parameter.detach()
        if tensor is None:
            continue
        module = shard.modules[path.removesuffix(".weight").removesuffix(".bias")]
        kind = "bias" if path.endswith(".bias") else "weight"
        dim = int(module.kind == "row" and kind == "weight")
        heights = [len(shard.span(axes[0])) for axes in module.parts.values()]
        for (name, axes), part in zip(module.parts.items(), tensor.split(heights), strict=True):
            sizes = owned_sizes(axes[dim])
            own = part.narrow(dim, part.shape[dim] - sizes[shard.rank], sizes[shard.rank])
            yield _Piece(f"{name}.{kind}", own, dim, sizes)


def _owned_sizes(shard: Shard, axis: Axis) -> list[int]:
    sizes: list[int] = []
    for rank in range(shard.tp):
        sizes.append(max(replace(shard, rank=rank).span(axis).stop - sum(sizes), 0))
    return sizes
