"""Operators on a GPU. Weights are held, and summed over ranks, as in the torch back end."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt3dist.ops.experts import Experts
from gpt3dist.ops.interface import (
    PLAIN_HEAD,
    Activation,
    Attention,
    Batch,
    Group,
    Head,
    KVShape,
    Norm,
    PlanLimits,
)
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.reference import TorchBackend, fused
from gpt3dist.ops.reference.int8 import Int8Matrix, TorchMatrix, matrix_values
from gpt3dist.ops.reference.lora import TorchLoraBank, slots_of
from gpt3dist.ops.reference.packed import PackedMatrix
from gpt3dist.ops.triton.activation import output_width
from gpt3dist.ops.triton.attention import attend
from gpt3dist.ops.triton.embedding import gather
from gpt3dist.ops.triton.experts import experts
from gpt3dist.ops.triton.gpu import describe
from gpt3dist.ops.triton.language import INTERPRETED
from gpt3dist.ops.triton.lora import TileBuffer, add_lora, cut_tiles
from gpt3dist.ops.triton.matmul import SMALL_BATCH_ROWS, Normed, linear, linear_into_norm, row_count
from gpt3dist.ops.triton.norm import AddNorm, add_norm
from gpt3dist.ops.triton.program import GRAPH_OUTPUTS, GRAPH_ROWS, GraphProgram
from gpt3dist.ops.triton.split_norm import HalfNormed
from gpt3dist.ops.weight import Weight

_HEAD_ROWS = 16  # cuBLAS has a slower kernel for logits whose rows are not aligned


class Matmul(NamedTuple):
    """x @ matrix.T, not yet computed."""

    x: Tensor
    matrix: TorchMatrix


class TritonBackend(TorchBackend):
    """Residuals, partial sums and logits are fp32; other activations have the weights' type.

    The norm of a single row is handed on as an `AddNorm`, which the next matmul computes. For a few
    rows on one rank, a row-parallel layer is handed on as a `Matmul`, which `add_norm` launches
    together with the first half of an RMSNorm.
    """

    group: Group  # known once the model has run

    def __init__(
        self,
        dtype: torch.dtype | str = "float32",
        quantize: str | None = None,
        device: torch.device | str = "cuda",
    ) -> None:
        super().__init__(dtype, quantize, device)
        _check_device(self.device)
        self.activations = torch.float32 if quantize == "int8" else self.dtype
        self.gpu = describe(self.device)
        self.capturable = True  # until the model does something that a graph cannot record
        self.scratch_bytes = 0
        self._logits: Tensor | None = None  # where every graph leaves its result

    def matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, chunk: int = 0
    ) -> TorchMatrix:
        matrix = super().matrix(parts, gated=gated, chunk=chunk)
        outputs = len(matrix_values(matrix))
        # The widest output, its activation and the residuals beside them: about three such tensors.
        scratch = 3 * GRAPH_ROWS * outputs * self.activations.itemsize
        if isinstance(matrix, PackedMatrix):  # dequantized for a prompt
            scratch += outputs * matrix.inputs * self.dtype.itemsize
        self.scratch_bytes = max(self.scratch_bytes, scratch)
        return _scales_by_group(matrix)

    def expert_matrix(
        self, parts: Sequence[Weight], count: int, *, gated: bool, chunk: int
    ) -> TorchMatrix:
        return _scales_by_group(super().matrix(parts, gated=gated, chunk=chunk))

    def table(self, weight: Weight, *, head: bool) -> Tensor | PackedMatrix:
        table = super().table(weight, head=head)
        # Rows of zeros embed as ids of other ranks do.
        if head and isinstance(table, Tensor) and len(table) % _HEAD_ROWS:
            table = F.pad(table, (0, 0, 0, -len(table) % _HEAD_ROWS))
        return table

    def embedding(self, batch: Batch, table: Tensor | PackedMatrix, first: int) -> Tensor:
        return gather(table, batch.tokens, torch.float32, first)

    def position_embedding(self, batch: Batch, table: Tensor | PackedMatrix) -> Tensor:
        return gather(table, batch.positions, torch.float32)

    def linear(
        self,
        x: Normed,
        matrix: TorchMatrix,
        bias: Tensor | None,
        activation: Activation | None,
    ) -> Tensor:
        return linear(x, matrix, bias, activation, self.activations, self.gpu)

    def partial_linear(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        return linear(x, matrix, None, None, torch.float32, self.gpu)

    def row_parallel(  # type: ignore[override]
        self, x: Tensor, matrix: TorchMatrix, group: Group
    ) -> Matmul | Tensor:
        # Rows that are not yet normalized could overflow fp16, and W8A8 rounds them in a launch.
        plain = self.dtype != torch.float16 and not isinstance(matrix, Int8Matrix)
        if plain and group.size == 1 and 1 < len(x) <= SMALL_BATCH_ROWS:
            return Matmul(x.to(self.dtype), matrix)
        return super().row_parallel(x, matrix, group)

    def lora_linear(
        self,
        x: Normed,
        matrix: TorchMatrix,
        bias: Tensor | None,
        activation: Activation | None,
        bank: TorchLoraBank,
        outputs_only: bool,
    ) -> Tensor:
        """W x stays fp32 until the update is added, or a small one would be rounded away."""
        x = self._rows(x)
        base = self.partial_linear(x, matrix)
        width = output_width(base.shape[1], activation)
        out = base.new_empty(len(base), width, dtype=self.activations)
        return add_lora(
            base, x, bank, self.lora_rows[outputs_only], bias, activation, out, self.gpu
        )

    def lora_row_parallel(
        self,
        x: Tensor,
        matrix: TorchMatrix,
        bank: TorchLoraBank,
        group: Group,
        outputs_only: bool,
    ) -> Tensor:
        y = self.partial_linear(x, matrix)
        if x.numel():
            add_lora(y, x, bank, self.lora_rows[outputs_only], None, None, y, self.gpu)
        return self.reduce(y, group)

    def tile_adapters(self, plan: Plan, rows: int, outputs: int) -> tuple[int, ...]:
        """Before a step that is padded to these sizes. Returns its `Bucket.lora`."""
        self.lora_rows = ()
        if not self.lora.applies_to(plan):
            return ()
        self.lora_rows = self._tile_buffer.upload(*map(cut_tiles, slots_of(plan), (rows, outputs)))
        return self.lora.version, *(len(tiles.slots) for tiles in self.lora_rows)

    @cached_property
    def _tile_buffer(self) -> TileBuffer:
        return TileBuffer(GRAPH_ROWS, self.device)

    def reduce(self, partial: Tensor, group: Group) -> Tensor:
        self.capturable &= group.capturable
        self.group = group
        return super().reduce(partial, group)

    def add_norm(  # type: ignore[override]
        self,
        update: Matmul | Tensor,
        bias: Tensor | None,
        residual: Normed | None,
        norm: Norm | None,
        scale: float = 1.0,
    ) -> tuple[Normed, Tensor]:
        residual = None if residual is None else self._rows(residual)
        if (
            isinstance(update, Matmul)
            and residual is not None
            and norm
            and norm.rms
            and norm.bias is None
        ):
            half = linear_into_norm(*update, bias, residual, scale, norm, self.gpu)
            return half, half.total
        update = self._rows(update)
        total = torch.empty_like(update, dtype=torch.float32)
        x = AddNorm(update, bias, residual, total, norm, scale)
        return x if len(update) == 1 and norm else self._rows(x), total

    def normalize(self, x: Matmul | Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        x = self._rows(x)
        total = torch.empty_like(x, dtype=torch.float32)
        return add_norm(AddNorm(x, bias, None, total, norm), torch.float32, self.gpu)

    def attention(
        self,
        batch: Batch,
        qkv: Tensor,
        spec: Attention,
        outputs_only: bool,
        gate: Tensor | None = None,
    ) -> Tensor:
        context = qkv  # which has no columns on a rank with no heads
        if spec.kv_of_head:
            context = attend(batch, qkv, spec, self.activations, self.gpu)
        return fused.gated(self.take_outputs(batch, context) if outputs_only else context, gate)

    def experts(self, x: Normed, layer: Experts) -> Tensor:
        terms = GRAPH_ROWS * layer.routing.top_k * layer.router.shape[1] * 4  # before their sum
        self.scratch_bytes = max(self.scratch_bytes, 2 * terms)
        return experts(self._rows(x).to(self.activations), layer, self.gpu)

    def take_outputs(self, batch: Batch, x: Normed) -> Tensor:
        x = self._rows(x)
        return x if batch.all_outputs else gather(x, batch.step.outputs, x.dtype)

    def logits(
        self,
        x: Normed,
        table: Tensor | PackedMatrix,
        group: Group,
        sizes: Sequence[int],
        head: Head = PLAIN_HEAD,
    ) -> Tensor:
        """Those of a step that could have a graph end in one buffer, which all graphs share."""
        rows, whole = row_count(x), group.size == 1
        if self._logits is None:
            width = len(table) if whole else sum(sizes)
            self._logits = self.empty((GRAPH_OUTPUTS, width))
            if not whole:
                self.scratch_bytes = max(self.scratch_bytes, 3 * self._logits.nbytes)
        kept = self._logits[:rows] if rows <= GRAPH_OUTPUTS else None
        own = linear(x, table, None, None, torch.float32, self.gpu, kept if whole else None)
        own = own[:, : sizes[group.rank]]
        if (finished := fused.finish_logits(own, head)) is not own:
            own.copy_(finished)
        logits = group.all_gather(own, sizes, dim=1)
        return logits if whole or kept is None else kept.copy_(logits)

    def receive(self, batch: Batch, width: int, fill: Callable[[Tensor], None]) -> Tensor:
        self.capturable = False
        return super().receive(batch, width, fill)

    def send(self, x: Tensor, take: Callable[[Tensor], None]) -> None:
        self.capturable = False
        super().send(x, take)

    def kv_memory(self, shape: KVShape, pages: int) -> Tensor:
        """With a spare page at the end, for the rows that pad a step to its bucket."""
        return super().kv_memory(shape, pages + 1)

    def compile(  # type: ignore[override]
        self, forward: Callable[[Batch], Tensor | None], kv_memory: Tensor, limits: PlanLimits
    ) -> GraphProgram:
        return GraphProgram(forward, kv_memory, limits, self)

    def drop_graph_outputs(self) -> None:
        """Once every graph has been destroyed."""
        self._logits = None

    def _rows(self, x: Matmul | Normed) -> Tensor:
        if isinstance(x, Matmul):
            return self.partial_linear(*x)
        if isinstance(x, HalfNormed):  # its reader is no plain matmul
            x = AddNorm(x.total, None, None, torch.empty_like(x.total), x.norm)
        return x if isinstance(x, Tensor) else add_norm(x, self.activations, self.gpu)


def _scales_by_group(matrix: TorchMatrix) -> TorchMatrix:
    """The kernels read one group's int8 scales for many outputs at a time."""
    if isinstance(matrix, Int8Matrix):
        matrix.scales = matrix.scales.T.contiguous().T
    return matrix


def _check_device(device: torch.device) -> None:
    if device.type != "cuda" and not INTERPRETED:
        raise ValueError(
            f"the triton back end runs on {device.type} only under Triton's slow interpreter: "
            "set TRITON_INTERPRET=1 before starting Python, or choose another backend"
        )
    if device.type == "cuda" and INTERPRETED:
        raise ValueError("TRITON_INTERPRET is set, so Triton would not use the GPU: unset it")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise ValueError(
            f"the triton back end needs compute capability 8.0 or more, which "
            f"{torch.cuda.get_device_name(device)} lacks: use backend='torch'"
        )
