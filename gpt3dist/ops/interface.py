"""What a back end provides to the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from gpt3dist.ops.experts import Experts
from gpt3dist.ops.lora import LoraBank, LoraShape
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.selection import Logits
from gpt3dist.ops.weight import Array, Weight

# Each back end has its own form of these; the model only hands them back to it.
Rows: TypeAlias = Any  # activations, [rows, width]
Matrix: TypeAlias = Any  # a weight, [out, in]
Batch: TypeAlias = Any  # the current step's tokens, positions and KV memory

Activation: TypeAlias = str  # a key of ACTIVATIONS


class ActivationSpec(NamedTuple):
    native_code: int  # its value in `enum Activation` of csrc/api.h
    gated: bool = False  # it combines a gate and an up projection


# The kernels are in csrc/kernels/linear.h, ops/reference/fused.py and ops/triton/activation.py.
ACTIVATIONS = {
    "gelu_tanh": ActivationSpec(1),
    "gelu": ActivationSpec(2),
    "squared_relu": ActivationSpec(3),
    "swiglu": ActivationSpec(4, gated=True),
    "relu": ActivationSpec(5),
    "geglu_tanh": ActivationSpec(6, gated=True),
    "geglu": ActivationSpec(7, gated=True),
    # a * sigmoid(1.702 * a) * (u + 1), where a = min(gate, 7) and u is up, clamped to [-7, 7].
    "clamped_swiglu": ActivationSpec(8, gated=True),
}


class Group(Protocol):
    """A tensor-parallel group: the ranks that share one layer."""

    rank: int
    size: int
    capturable: bool  # its collectives can be part of a CUDA graph

    def all_reduce(self, tensor: Array) -> None:
        """Sum over ranks, in place."""

    def all_gather(self, tensor: Array, sizes: Sequence[int], dim: int) -> Array:
        """Join the ranks' tensors, whose extents along `dim` are `sizes`."""


class SingleRank:
    """The group of an unsplit model."""

    rank = 0
    size = 1
    capturable = True

    def all_reduce(self, tensor: Array) -> None:
        pass

    def all_gather(self, tensor: Array, sizes: Sequence[int], dim: int) -> Array:
        return tensor


class Norm(NamedTuple):
    weight: Array
    bias: Array | None
    epsilon: float
    rms: bool


class Rotation(NamedTuple):
    table: Array  # [positions, 2, pairs] fp32: cosines, then sines
    interleaved: bool  # pairs are (2i, 2i + 1) rather than (i, i + pairs)


class Alibi(NamedTuple):
    """Adds scale * slope * (key position - query position) to a scaled score."""

    slopes: Array  # [local query heads] fp32
    scale: float = 1.0
    bfloat16: bool = False  # it adds scale * bf16(slope * bf16(key position)) instead


class HeadsNorm(NamedTuple):
    """An RMSNorm across all ranks' query heads, and another across their key heads."""

    query: Norm  # with this rank's part of the gain
    key: Norm
    head_size: int
    heads: range  # this rank's query heads
    kv_heads: range
    copied_kv_heads: int  # of those, the leading ones that an earlier rank holds and counts
    total_heads: int
    total_kv_heads: int


class Head(NamedTuple):
    """What follows the head's matmul y: softcap * tanh((scale * y + bias) / softcap)."""

    bias: Array | None = None
    scale: float = 1.0
    softcap: float = 0.0  # 0 for none


PLAIN_HEAD = Head()


@dataclass(frozen=True)
class Attention:
    """One layer's attention on one rank. Its input is [query heads | key heads | value heads]."""

    layer: int  # index within a KV page
    head_size: int
    kv_of_head: tuple[int, ...]  # local KV head of each local query head, never falling
    scale: float
    window: int = 0  # a token sees this many positions, its own included; 0 is all
    rotation: Rotation | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    softcap: float = 0.0  # a scaled score s becomes softcap * tanh(s / softcap), before ALiBi
    alibi: Alibi | None = None
    sinks: Array | None = None  # [local query heads] fp32: logits that only join the denominator
    kv_group: int = 0  # which of the plan's `kv_pages` it reads and writes

    @property
    def kv_heads(self) -> int:
        return len(set(self.kv_of_head))

    @property
    def adjusts_scores(self) -> bool:
        """Whether the softmax takes more than scaled and masked scores."""
        return bool(self.softcap or self.alibi) or self.sinks is not None


class KVShape(NamedTuple):
    layers: int
    heads: int
    head_size: int


class PlanLimits(NamedTuple):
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

    def build_draft(self, start: int = 0, end: int = 100) -> None:
        """Make the 4-bit weights that draft plans run on, from `start` to `end` percent of them."""


class Backend(Protocol):
    """The operators. `ops.capabilities` says what else a caller may rely on.

    Widths may be zero: a rank can hold no heads, columns or vocabulary rows.
    """

    dtype: Any  # of float weights: its name on the native back end, and otherwise torch's
    quantize: str | None  # "int8", "int4", or the format in which the checkpoint is stored

    def matrix(self, parts: Sequence[Weight], *, gated: bool = False, chunk: int = 0) -> Matrix:
        """Stack `parts` along the outputs. `gated` parts are a gate and an up projection.

        `chunk` marks a row-parallel weight, whose inputs are summed in chunks of that length.
        """

    def expert_matrix(
        self, parts: Sequence[Weight], count: int, *, gated: bool, chunk: int
    ) -> Matrix:
        """Like `matrix`, from the parts of `count` experts, one expert after another."""

    def router_matrix(self, weight: Weight) -> Matrix:
        """A weight that stays fp32 at any precision."""

    def table(self, weight: Weight, *, head: bool) -> Matrix:
        """A weight for `embedding` and, if `head`, for `logits`."""

    def vector(self, values: Array) -> Array:
        """A bias or a norm's gain, in fp32."""

    def empty(self, shape: tuple[int, ...]) -> Array:
        """An fp32 array that operators can read, such as the RoPE table."""

    def from_numpy(self, values: np.ndarray) -> Array:
        """`values` in a form that can be assigned to a part of an `empty` array."""

    def embedding(self, batch: Batch, table: Matrix, first: int) -> Rows:
        """A partial sum: `table` holds the ids from `first` on, and other ids give zero."""

    def position_embedding(self, batch: Batch, table: Matrix) -> Rows: ...

    def linear(
        self, x: Rows, matrix: Matrix, bias: Array | None, activation: Activation | None
    ) -> Rows:
        """A column-parallel matmul, fused with its bias and activation."""

    def partial_linear(self, x: Rows, matrix: Matrix) -> Rows:
        """A matmul with an fp32 result: a row-parallel layer's term, or a replicated layer."""

    def row_parallel(self, x: Rows, matrix: Matrix, group: Group) -> Rows:
        """The all-reduce of `partial_linear`. Only `add_norm` or `normalize` may read it."""

    def experts(self, x: Rows, layer: Experts) -> Rows:
        """Routing, and this rank's term of the weighted sum of each row's experts."""

    def lora_bank(self, shape: LoraShape) -> LoraBank:
        """An empty bank of adapters for one linear layer."""

    def lora_active(self) -> bool:
        """Whether the present step has adapters. Only then may the next two be called."""

    def lora_linear(
        self,
        x: Rows,
        matrix: Matrix,
        bias: Array | None,
        activation: Activation | None,
        bank: Any,
        outputs_only: bool,
    ) -> Rows:
        """`linear`, with B A x of each row's adapter added before the activation."""

    def lora_row_parallel(
        self, x: Rows, matrix: Matrix, bank: Any, group: Group, outputs_only: bool
    ) -> Rows:
        """`row_parallel`, plus B A x of each row's adapter."""

    def reduce(self, partial: Rows, group: Group) -> Rows:
        """The all-reduce of the ranks' partial sums."""

    def add_norm(
        self,
        update: Rows,
        bias: Array | None,
        residual: Rows | None,
        norm: Norm | None,
        scale: float = 1.0,
    ) -> tuple[Rows, Rows]:
        """bias_dropout_add and a norm: (norm(sum), sum) of (update + bias) * scale + residual.

        The sum is fp32, and may overwrite `residual`. The first result is for matmuls to read;
        without a norm it is the sum too.
        """

    def normalize(self, x: Rows, bias: Array | None, norm: Norm) -> Rows:
        """norm(x + bias) in fp32, for the residual stream."""

    def norm_across_heads(self, qkv: Rows, spec: HeadsNorm, group: Group) -> Rows:
        """Norms the queries and keys of attention's input, with one small all-reduce."""

    def clamp(self, x: Rows, limit: float) -> Rows:
        """To [-limit, limit]."""

    def attention(
        self, batch: Batch, qkv: Rows, spec: Attention, outputs_only: bool, gate: Rows | None = None
    ) -> Rows:
        """RoPE and the KV write for every row, then scale_mask_softmax attention.

        The result is multiplied by sigmoid(`gate`), which has the result's rows.
        """

    def take_outputs(self, batch: Batch, x: Rows) -> Rows:
        """The rows whose logits are wanted."""

    def logits(
        self, x: Rows, table: Matrix, group: Group, sizes: Sequence[int], head: Head = PLAIN_HEAD
    ) -> Rows:
        """fp32 logits over the whole vocabulary, of which rank r holds `sizes[r]` ids."""

    def receive(self, batch: Batch, width: int, fill: Callable[[Array], None]) -> Rows:
        """fp32 rows that `fill` writes on each step: the input of a pipeline stage."""

    def send(self, x: Rows, take: Callable[[Array], None]) -> None:
        """Hand fp32 rows to `take` on each step; they are valid only during that call."""

    def kv_memory(self, shape: KVShape, pages: int) -> Any: ...

    def compile(
        self, forward: Callable[[Batch], Rows | None], kv_memory: Any, limits: PlanLimits
    ) -> Program:
        """`forward` returns the result of `logits`, or None after `send`.

        Every rank calls this at the same time: it may run the model.
        """
