"""What a back end provides to the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from gpt3dist.ops.plan import Plan
from gpt3dist.ops.selection import Logits
from gpt3dist.ops.weight import Array, Weight

# Each back end has its own form of these; the model only hands them back to it.
Rows: TypeAlias = Any  # activations, [rows, width]
Matrix: TypeAlias = Any  # a weight, [out, in]
Batch: TypeAlias = Any  # the current step's tokens, positions and KV memory

Activation = Literal["gelu_tanh", "gelu", "squared_relu", "swiglu"]


class Group(Protocol):
    """The ranks that share one layer."""

    rank: int
    size: int
    capturable: bool  # its collectives can be part of a CUDA graph

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum over ranks, in place."""

    def all_gather(self, tensor: Tensor, sizes: Sequence[int], dim: int) -> Tensor:
        """Join the ranks' tensors, whose extents along `dim` are `sizes`."""


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    rms: bool


class Rotation(NamedTuple):
    table: Tensor  # [positions, 2, pairs] fp32: cosines, then sines
    interleaved: bool  # pairs are (2i, 2i + 1) rather than (i, i + pairs)


@dataclass(frozen=True)
class Attention:
    """One layer's attention on one rank. Its input is [query heads | key heads | value heads]."""

    layer: int  # index in this rank's KV memory
    head_size: int
    kv_of_head: tuple[int, ...]  # local KV head of each local query head, never falling
    scale: float
    window: int = 0  # a token sees this many positions, its own included; 0 is all
    rotation: Rotation | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    @property
    def kv_heads(self) -> int:
        return len(set(self.kv_of_head))


class KVShape(NamedTuple):
    layers: int
    heads: int
    head_size: int


class Limits(NamedTuple):
    """The most that one plan may hold."""

    rows: int
    outputs: int
    positions: int


class Program(Protocol):
    """A forward pass, ready to run on any plan within its limits."""

    def run(self, plan: Plan) -> Logits | None:
        """None on a rank that does not end with the logits."""

    def draft_bytes(self) -> int:
        """Memory that `build_draft` takes on this rank; 0 if a draft cannot pay here."""

    def build_draft(self) -> None:
        """Make the 4-bit weights that draft plans run on."""


class Backend(Protocol):
    """Widths may be zero: a rank can hold no heads, columns or vocabulary rows."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of the weights
    quantize: str | None

    def matrix(self, parts: Sequence[Weight], *, gated: bool = False, chunk: int = 0) -> Matrix:
        """Stack `parts` along the outputs. `gated` parts are SwiGLU's gate and up.

        `chunk` marks a row-parallel weight, whose inputs are summed in runs of that length.
        """

    def table(self, weight: Weight, *, head: bool) -> Matrix:
        """A weight for `embedding` and, if `head`, for `logits`."""

    def vector(self, values: Array) -> Tensor:
        """A bias or a norm's gain."""

    def embedding(self, batch: Batch, table: Matrix, first: int) -> Rows:
        """A partial sum: `table` holds the ids from `first` on, and other ids give zero."""

    def position_embedding(self, batch: Batch, table: Matrix) -> Rows: ...

    def linear(
        self, x: Rows, matrix: Matrix, bias: Tensor | None, activation: Activation | None
    ) -> Rows:
        """The product with its epilogue: bias, bias_gelu or SwiGLU."""

    def partial_linear(self, x: Rows, matrix: Matrix) -> Rows:
        """This rank's term of a row-parallel product."""

    def reduce(self, partial: Rows, group: Group) -> Rows:
        """The sum of the ranks' partial sums."""

    def add_norm(
        self, update: Rows, bias: Tensor | None, residual: Rows | None, norm: Norm | None
    ) -> tuple[Rows, Rows]:
        """bias_dropout_add and a norm: (norm(sum), sum) of (update + bias) + residual in fp32.

        It may overwrite `residual`. Without a norm both results are the sum.
        """

    def attention(self, batch: Batch, qkv: Rows, spec: Attention, outputs_only: bool) -> Rows:
        """RoPE and the KV write for every row, then scale_mask_softmax attention."""

    def take_outputs(self, batch: Batch, x: Rows) -> Rows:
        """The rows whose logits are wanted."""

    def logits(self, x: Rows, table: Matrix, group: Group, sizes: Sequence[int]) -> Rows:
        """fp32 logits over the whole vocabulary, of which rank r holds `sizes[r]` ids."""

    def receive(self, batch: Batch, width: int, fill: Callable[[Tensor], None]) -> Rows:
        """fp32 rows that `fill` writes on each step: the input of a pipeline stage."""

    def send(self, x: Rows, take: Callable[[Tensor], None]) -> None:
        """Hand fp32 rows to `take` on each step; they are valid only during that call."""

    def page_bytes(self, shape: KVShape) -> int: ...

    def kv_memory(self, shape: KVShape, pages: int) -> Any: ...

    def compile(
        self, forward: Callable[[Batch], Rows | None], kv_memory: Any, limits: Limits
    ) -> Program:
        """`forward` returns the result of `logits`, or None after `send`.

        Every rank calls this at the same time: it may run the model.
        """
