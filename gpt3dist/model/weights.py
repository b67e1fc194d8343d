"""A torch model's parameters and gradients, seen as the canonical tensors of the whole model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpt3dist.model.layout import Shard, canonical_tensors
from gpt3dist.ops.interface import Group

# The canonical tensors that are stacked in each module's parameters.
_STACKED = {
    "word_embeddings": ("word_embeddings",),
    "position_embeddings": ("position_embeddings",),
    "input_layernorm": ("input_norm",),
    "query_key_value": ("attention.query", "attention.key", "attention.value"),
    "query_norm": ("attention.query_norm",),
    "key_norm": ("attention.key_norm",),
    "dense": ("attention.dense",),
    "post_attention_layernorm": ("post_attention_norm",),
    "dense_h_to_4h": ("mlp.gate", "mlp.up"),
    "dense_4h_to_h": ("mlp.down",),
    "final_layernorm": ("final_norm",),
    "output_layer": ("head",),
}


class _Piece(NamedTuple):
    """What a rank alone answers for: a copy counts on the first rank that holds it."""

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
    specs = canonical_tensors(shard.config)
    axes = {axis for spec in specs.values() for axis in spec.axes}
    owned = {axis: _owned_sizes(shard, axis) for axis in axes}
    for path, parameter in model.named_parameters():
        tensor = parameter.grad if gradients else parameter.detach()
        if tensor is None:
            continue
        names = [name for name in _canonical_names(path) if name in specs]
        heights = [len(shard.span(specs[name].axes[0])) for name in names]
        for name, part in zip(names, tensor.split(heights), strict=True):
            dim = int(specs[name].axes[-1] in ("heads", "ffn") and part.ndim == 2)  # a row layer
            sizes = owned[specs[name].axes[dim]]
            own = sizes[shard.rank]
            yield _Piece(name, part.narrow(dim, part.shape[dim] - own, own), dim, sizes)


def _canonical_names(path: str) -> list[str]:
    words = path.split(".")
    kind = words.pop() if words[-1] in ("weight", "bias") else "weight"
    layer = f"layers.{words[1]}." if words[0] == "layers" else ""
    return [f"{layer}{module}.{kind}" for module in _STACKED[words[-1]]]


def _owned_sizes(shard: Shard, axis: str) -> list[int]:
    sizes: list[int] = []
    for rank in range(shard.tp):
        sizes.append(max(replace(shard, rank=rank).span(axis).stop - sum(sizes), 0))
    return sizes
