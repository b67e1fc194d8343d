"""Megatron's three parallel layers. Each is built from this rank's slice of the weights."""

from collections.abc import Sequence

from torch import Tensor, nn

from gpt3dist.ops.interface import Activation, Backend, Batch, Group, Rows, Weight
from gpt3dist.parallel.partition import Partition


class ColumnParallelLinear(nn.Module):
    """Holds some of the outputs of one or more stacked projections, and needs no communication."""

    def __init__(
        self,
        ops: Backend,
        group: Group,
        weights: Sequence[Weight],
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        super().__init__()
        self.ops, self.group, self.activation = ops, group, activation
        self.weight = ops.matrix(weights, gated=activation == "swiglu")
        self.bias = None if bias is None else ops.vector(bias)

    def forward(self, x: Rows) -> Rows:
        return self.ops.linear(x, self.weight, self.bias, self.activation)


class RowParallelLinear(nn.Module):
    """Holds some of the inputs, in whole chunks, and sums the ranks' products."""

    def __init__(
        self, ops: Backend, group: Group, weight: Weight, bias: Tensor | None, chunk: int
    ) -> None:
        super().__init__()
        self.ops, self.group = ops, group
        self.weight = ops.matrix([weight], chunk=chunk)
        self.bias = None if bias is None else ops.vector(bias)

    def forward(self, x: Rows) -> tuple[Rows, Tensor | None]:
        """The bias is returned, to be added once together with the residual."""
        return self.ops.reduce(self.ops.partial_linear(x, self.weight), self.group), self.bias


class VocabParallelEmbedding(nn.Module):
    """Holds some of the vocabulary's rows, as the embedding, the output head or both."""

    def __init__(
        self, ops: Backend, group: Group, weight: Weight, vocabulary: Partition, *, head: bool
    ) -> None:
        super().__init__()
        self.ops, self.group, self.vocabulary = ops, group, vocabulary
        self.weight = ops.table(weight, head=head)

    def forward(self, batch: Batch) -> Rows:
        first = self.vocabulary[self.group.rank].start
        return self.ops.reduce(self.ops.embedding(batch, self.weight, first), self.group)

    def logits(self, x: Rows) -> Rows:
        return self.ops.logits(x, self.weight, self.group, self.vocabulary.sizes)
