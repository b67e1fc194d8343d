"""Megatron's three parallel layers, with its arguments and results. Sizes need not divide evenly.

Used alone, a layer draws its whole matrix with `init_method` and keeps a slice, so one seed gives
the same weights at any degree. The model passes `stored` weights instead, and its own `ops`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpt3dist.ops.interface import Activation, Backend, Batch, Group, Rows
from gpt3dist.ops.reference.backend import TorchBackend, look_up
from gpt3dist.ops.weight import Array, Weight
from gpt3dist.parallel import mappings
from gpt3dist.parallel.differentiable import DifferentiableOps
from gpt3dist.parallel.group import GroupLike, as_group
from gpt3dist.parallel.partition import Partition

InitMethod = Callable[[Tensor], object]  # fills a tensor in place


class Stored(NamedTuple):
    """This rank's slices of a layer, and how the back end `ops` is to hold them."""

    ops: Backend
    weights: Sequence[Weight]  # stacked along the outputs
    bias: Array | None = None
    chunk: int = 1  # the split dimension is dealt out in runs of this length
    activation: Activation | None = None  # of a column layer
    copied: mappings.CopiedHeads | None = None  # of a column layer
    head: bool = False  # an embedding that also gives logits


class ColumnParallelLinear(nn.Module):
    """Holds some of the outputs. With `sequence_parallel` its input is split on dimension 0."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        bias: bool = True,
        gather_output: bool = False,
        skip_bias_add: bool = False,
        sequence_parallel: bool = False,
        init_method: InitMethod = nn.init.xavier_normal_,
        tp_group: GroupLike = None,
        stored: Stored | None = None,
    ) -> None:
        super().__init__()
        self.group = as_group(tp_group)
        self.gather_output, self.skip_bias_add = gather_output, skip_bias_add
        self.sequence_parallel = sequence_parallel
        self.outputs = Partition(output_size, self.group.size)
        stored = stored or _draw((output_size, input_size), 0, self.group, init_method, bias)
        self.activation, self.copied = stored.activation, stored.copied
        self.weight = stored.ops.matrix(stored.weights, gated=self.activation == "swiglu")
        self.bias = None if stored.bias is None else stored.ops.vector(stored.bias)

    def forward(self, x: Rows, ops: Backend | None = None) -> tuple[Rows, Tensor | None]:
        """The output and, with `skip_bias_add`, this rank's bias."""
        group, weight, bias = self.group, self.weight, self.bias
        if ops is None:
            rows = mappings.exchange(len(x), group, x.device) if self.sequence_parallel else None
            ops = DifferentiableOps(group, weight, rows)
        if self.copied and isinstance(ops, DifferentiableOps):
            weight = mappings.tie_copied_heads(weight, group, self.copied)
            bias = None if bias is None else mappings.tie_copied_heads(bias, group, self.copied)
        y = ops.linear(x, weight, None if self.skip_bias_add else bias, self.activation)
        if self.gather_output:
            y = mappings.gather_from_ranks(y, group, self.outputs.sizes, -1)
        return y, bias if self.skip_bias_add else None


class RowParallelLinear(nn.Module):
    """Holds some of the inputs, and sums the ranks' products.

    With `sequence_parallel` its output is split on dimension 0.
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        bias: bool = True,
        input_is_parallel: bool = True,
        skip_bias_add: bool = False,
        sequence_parallel: bool = False,
        init_method: InitMethod = nn.init.xavier_normal_,
        tp_group: GroupLike = None,
        stored: Stored | None = None,
    ) -> None:
        super().__init__()
        self.group = as_group(tp_group)
        self.input_is_parallel, self.skip_bias_add = input_is_parallel, skip_bias_add
        self.sequence_parallel = sequence_parallel
        stored = stored or _draw((output_size, input_size), 1, self.group, init_method, bias)
        self.inputs = Partition(input_size, self.group.size, stored.chunk)
        self.weight = stored.ops.matrix(stored.weights, chunk=stored.chunk)
        self.bias = None if stored.bias is None else stored.ops.vector(stored.bias)

    def forward(self, x: Rows, ops: Backend | None = None) -> tuple[Rows, Tensor | None]:
        """The output and, with `skip_bias_add`, the bias."""
        group, bias = self.group, self.bias
        if ops is None:
            rows = Partition(len(x), group.size).sizes if self.sequence_parallel else None
            ops = DifferentiableOps(group, self.weight, rows)
            bias = ops.replicated(bias)
        if not self.input_is_parallel:
            x = mappings.scatter_to_ranks(x, group, self.inputs.sizes, -1)
        y = ops.reduce(ops.partial_linear(x, self.weight), group)
        return (y, bias) if self.skip_bias_add or bias is None else (y + bias.to(y.dtype), None)


class VocabParallelEmbedding(nn.Module):
    """Holds some of the vocabulary's rows, as the embedding, the output head or both."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        init_method: InitMethod = nn.init.xavier_normal_,
        tp_group: GroupLike = None,
        stored: Stored | None = None,
    ) -> None:
        super().__init__()
        self.group = as_group(tp_group)
        stored = stored or _draw((num_embeddings, embedding_dim), 0, self.group, init_method, False)
        self.vocabulary = Partition(num_embeddings, self.group.size, stored.chunk)
        self.weight = stored.ops.table(stored.weights[0], head=stored.head)

    def forward(self, ids: Tensor | Batch, ops: Backend | None = None) -> Rows:
        """`ids` have any shape. With `ops` they are that back end's batch."""
        first = self.vocabulary[self.group.rank].start
        if ops is not None:
            return ops.reduce(ops.embedding(ids, self.weight, first), self.group)
        check_ids("ids", ids, self.vocabulary.total)
        return mappings.reduce_from_ranks(look_up(ids - first, self.weight), self.group)

    def logits(self, x: Rows, ops: Backend) -> Rows:
        return ops.logits(x, self.weight, self.group, self.vocabulary.sizes)


def check_ids(name: str, ids: Tensor, count: int) -> None:
    """An id that no rank holds would silently embed as zeros."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {ids.dtype}")
    wrong = ids[(ids < 0) | (ids >= count)]
    if len(wrong):
        raise ValueError(f"{name} must be from 0 to {count - 1}, but one is {int(wrong[0])}")


def _draw(
    shape: tuple[int, int], dim: int, group: Group, init_method: InitMethod, bias: bool
) -> Stored:
    whole = torch.empty(shape)
    init_method(whole)
    own = whole.split(Partition(shape[dim], group.size).sizes, dim)[group.rank]
    ops = TorchBackend(whole.dtype, device=whole.device)
    return Stored(ops, [Weight("float", own)], torch.zeros(len(own)) if bias else None)
