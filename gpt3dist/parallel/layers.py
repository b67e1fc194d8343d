"""Megatron's three parallel layers, with its arguments and results. Sizes need not divide evenly.

A layer draws its whole matrix with `init_method` and keeps a slice, so one seed gives the same
weights at any degree.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt3dist.ops.interface import Group
from gpt3dist.ops.reference.backend import look_up
from gpt3dist.parallel import mappings
from gpt3dist.parallel.group import GroupLike, as_group
from gpt3dist.parallel.partition import Partition

InitMethod = Callable[[Tensor], object]  # fills a tensor in place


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
    ) -> None:
        super().__init__()
        self.group = as_group(tp_group)
        self.gather_output, self.skip_bias_add = gather_output, skip_bias_add
        self.sequence_parallel = sequence_parallel
        self.outputs = Partition(output_size, self.group.size)
        self.weight = _initial_weight((output_size, input_size), 0, self.group, init_method)
        self.bias = _initial_bias(self.weight) if bias else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output and, with `skip_bias_add`, this rank's bias."""
        group, bias = self.group, self.bias
        rows = mappings.exchange(len(x), group, x.device) if self.sequence_parallel else None
        y = mappings.column_parallel_linear(x, self.weight, group, rows)
        if bias is not None and not self.skip_bias_add:
            y, bias = y + bias.to(y.dtype), None
        if self.gather_output:
            y = mappings.gather_from_ranks(y, group, self.outputs.sizes, -1)
        return y, bias


class RowParallelLinear(nn.Module):
    """Holds some of the inputs, and all-reduces the ranks' partial results.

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
    ) -> None:
        super().__init__()
        self.group = as_group(tp_group)
        self.input_is_parallel, self.skip_bias_add = input_is_parallel, skip_bias_add
        self.sequence_parallel = sequence_parallel
        self.inputs = Partition(input_size, self.group.size)
        self.weight = _initial_weight((output_size, input_size), 1, self.group, init_method)
        self.bias = _initial_bias(self.weight) if bias else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output and, with `skip_bias_add`, the bias."""
        group = self.group
        bias: Tensor | None = self.bias
        if not self.input_is_parallel:
            x = mappings.scatter_to_ranks(x, group, self.inputs.sizes, -1)
        y = mappings.reduce_from_ranks(F.linear(x.to(self.weight.dtype), self.weight), group)
        if self.sequence_parallel:
            y = mappings.scatter_to_ranks(y, group, Partition(len(y), group.size).sizes, 0)
            bias = None if bias is None else mappings.copy_to_ranks(bias, group)
        return (y, bias) if self.skip_bias_add or bias is None else (y + bias.to(y.dtype), None)


class VocabParallelEmbedding(nn.Module):
    """Holds some of the vocabulary's rows."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        init_method: InitMethod = nn.init.xavier_normal_,
        tp_group: GroupLike = None,
    ) -> None:
        super().__init__()
        self.group = as_group(tp_group)
        self.vocabulary = Partition(num_embeddings, self.group.size)
        self.weight = _initial_weight((num_embeddings, embedding_dim), 0, self.group, init_method)

    def forward(self, ids: Tensor) -> Tensor:
        return embed(ids, self.weight, self.vocabulary, self.group)


def embed(ids: Tensor, weight: Tensor, vocabulary: Partition, group: Group) -> Tensor:
    """The embeddings of `ids`, of any shape, from this rank's rows of the vocabulary."""
    check_ids("ids", ids, vocabulary.total)
    return mappings.reduce_from_ranks(look_up(ids - vocabulary[group.rank].start, weight), group)


def check_ids(name: str, ids: Tensor, count: int) -> None:
    """An id that no rank holds would silently embed as zeros."""
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, not {ids.dtype}")
    wrong = ids[(ids < 0) | (ids >= count)]
    if len(wrong):
        raise ValueError(f"{name} must be from 0 to {count - 1}, but one is {int(wrong[0])}")


def _initial_weight(
    shape: tuple[int, int], dim: int, group: Group, init_method: InitMethod
) -> nn.Parameter:
    whole = torch.empty(shape)
    init_method(whole)
    own = whole.split(Partition(shape[dim], group.size).sizes, dim)[group.rank]
    return nn.Parameter(own.clone(memory_format=torch.contiguous_format))


def _initial_bias(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.new_zeros(len(weight), dtype=torch.float32))
