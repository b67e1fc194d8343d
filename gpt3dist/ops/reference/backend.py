"""Operators in plain torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpt3dist.ops.experts import Experts
from gpt3dist.ops.interface import (
    PLAIN_HEAD,
    Activation,
    Attention,
    Group,
    Head,
    HeadsNorm,
    KVShape,
    Norm,
    PlanLimits,
)
from gpt3dist.ops.lora import LoraShape, LoraState
from gpt3dist.ops.plan import PAGE_TOKENS, Plan
from gpt3dist.ops.reference import fused
from gpt3dist.ops.reference.attention import PagedBatch, split_heads
from gpt3dist.ops.reference.experts import experts
from gpt3dist.ops.reference.int8 import Int8Matrix, TorchMatrix
from gpt3dist.ops.reference.lora import TorchLoraBank, rows_by_slot, slots_of
from gpt3dist.ops.reference.packed import PackedMatrix
from gpt3dist.ops.reference.selection import TorchLogits
from gpt3dist.ops.reference.transfer import to_torch
from gpt3dist.ops.weight import Array, Weight


def look_up(ids: Tensor, table: Tensor) -> Tensor:
    """Rows of `table`, and zeros for ids outside it."""
    if not len(table):
        return table.sum(0).repeat(*ids.shape, 1)  # zeros that autograd still follows
    held = (ids >= 0) & (ids < len(table))
    return F.embedding(ids * held, table).masked_fill(~held[..., None], 0)


class TorchBackend:
    def __init__(
        self,
        dtype: torch.dtype | str = "float32",
        quantize: str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.dtype: torch.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        self.quantize, self.device = quantize, torch.device(device)
        self.lora = LoraState()
        self.lora_rows: Sequence[Any] = ()  # the step's rows by adapter, then its output rows

    def matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, chunk: int = 0
    ) -> TorchMatrix:
        # No kernel here applies a scale to each input.
        parts = [p if p.input_scales is None else Weight("float", p.dequantize()) for p in parts]
        int4, stored = self.quantize == "int4", [p for p in parts if p.format != "float"]
        if self.quantize == "int8" and all(part.is_plain_int8 for part in stored):
            return Int8Matrix(parts, chunk, self.device)
        if int4 or (self.quantize and stored):
            return PackedMatrix(parts, chunk, self.device, self.dtype, int4)
        return torch.cat([self._floats(part) for part in parts])

    def expert_matrix(
        self, parts: Sequence[Weight], count: int, *, gated: bool, chunk: int
    ) -> TorchMatrix:
        return TorchBackend.matrix(self, parts, gated=gated, chunk=chunk)

    def router_matrix(self, weight: Weight) -> Tensor:
        return self.vector(weight.dequantize()).contiguous()

    def table(self, weight: Weight, *, head: bool) -> Tensor | PackedMatrix:
        if self.quantize and weight.format != "float" and not weight.is_plain_int8:
            return PackedMatrix([weight], 0, self.device, self.dtype)
        return self._floats(weight).clone(memory_format=torch.contiguous_format)

    def vector(self, values: Array) -> Tensor:
        return to_torch(values).to(self.device, torch.float32, copy=True)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def from_numpy(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def embedding(self, batch: PagedBatch, table: Tensor | PackedMatrix, first: int) -> Tensor:
        ids = batch.tokens - first
        return look_up(ids, table) if isinstance(table, Tensor) else table.look_up(ids)

    def position_embedding(self, batch: PagedBatch, table: Tensor | PackedMatrix) -> Tensor:
        if isinstance(table, PackedMatrix):
            return table.look_up(batch.positions)
        return F.embedding(batch.positions, table).float()

    def linear(
        self,
        x: Tensor,
        matrix: TorchMatrix,
        bias: Tensor | None,
        activation: Activation | None,
    ) -> Tensor:
        return fused.bias_activation(self.partial_linear(x, matrix), bias, activation)

    def partial_linear(self, x: Tensor, matrix: TorchMatrix) -> Tensor:
        return F.linear(x.to(self.dtype), matrix) if isinstance(matrix, Tensor) else matrix(x)

    def experts(self, x: Tensor, layer: Experts) -> Tensor:
        return experts(x, layer)

    def lora_bank(self, shape: LoraShape) -> TorchLoraBank:
        return TorchLoraBank(shape, self.dtype, self.device, self.lora)

    def lora_active(self) -> bool:
        return bool(self.lora_rows)

    def lora_linear(
        self,
        x: Tensor,
        matrix: TorchMatrix,
        bias: Tensor | None,
        activation: Activation | None,
        bank: TorchLoraBank,
        outputs_only: bool,
    ) -> Tensor:
        y = bank.add(self.partial_linear(x, matrix), x, self.lora_rows[outputs_only])
        return fused.bias_activation(y, bias, activation)

    def lora_row_parallel(
        self,
        x: Tensor,
        matrix: TorchMatrix,
        bank: TorchLoraBank,
        group: Group,
        outputs_only: bool,
    ) -> Tensor:
        """B is linear, so each rank applies it to its own term, and one all-reduce serves."""
        y = bank.add(self.partial_linear(x, matrix), x, self.lora_rows[outputs_only])
        return self.reduce(y, group)

    def sort_by_adapter(self, plan: Plan) -> None:
        """Before each step."""
        slots = slots_of(plan) if self.lora.applies_to(plan) else ()
        self.lora_rows = [rows_by_slot(each, self.device) for each in slots]

    def row_parallel(self, x: Tensor, matrix: TorchMatrix, group: Group) -> Tensor:
        return self.reduce(self.partial_linear(x, matrix), group)

    def reduce(self, partial: Tensor, group: Group) -> Tensor:
        if group.size > 1:
            partial = partial.float()
            group.all_reduce(partial)
        return partial

    def add_norm(
        self,
        update: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        norm: Norm | None,
        scale: float = 1.0,
    ) -> tuple[Tensor, Tensor]:
        total = fused.bias_dropout_add(update, bias, residual, scale=scale)
        return fused.normalize(total, norm), total

    def normalize(self, x: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        return fused.normalize(fused.bias_dropout_add(x, bias, None), norm)

    def norm_across_heads(self, qkv: Tensor, spec: HeadsNorm, group: Group) -> Tensor:
        size = spec.head_size
        q, k, v = qkv.float().split([len(spec.heads) * size, *2 * [len(spec.kv_heads) * size]], 1)
        own = [x.square().sum(1) for x in (q, k[:, spec.copied_kv_heads * size :])]
        q_squares, k_squares = self._sum_squares(torch.stack(own, 1), group).split(1, 1)
        q = q * (q_squares / (spec.total_heads * size) + spec.query.epsilon).rsqrt()
        k = k * (k_squares / (spec.total_kv_heads * size) + spec.key.epsilon).rsqrt()
        return torch.cat([q * spec.query.weight, k * spec.key.weight, v], 1).to(qkv.dtype)

    def clamp(self, x: Tensor, limit: float) -> Tensor:
        return x.clamp(-limit, limit)

    def attention(
        self,
        batch: PagedBatch,
        qkv: Tensor,
        spec: Attention,
        outputs_only: bool,
        gate: Tensor | None = None,
    ) -> Tensor:
        context = batch.attend(*split_heads(qkv, batch.rope_rows, spec), spec).flatten(1)
        return fused.gated(self.take_outputs(batch, context) if outputs_only else context, gate)

    def take_outputs(self, batch: PagedBatch, x: Tensor) -> Tensor:
        return x[batch.outputs]

    def logits(
        self,
        x: Tensor,
        table: Tensor | PackedMatrix,
        group: Group,
        sizes: Sequence[int],
        head: Head = PLAIN_HEAD,
    ) -> Tensor:
        own = F.linear(x.to(self.dtype), table) if isinstance(table, Tensor) else table(x)
        own = fused.finish_logits(own.float(), head)
        return group.all_gather(own, sizes, dim=1)

    def receive(self, batch: PagedBatch, width: int, fill: Callable[[Tensor], None]) -> Tensor:
        x = self.empty((len(batch.tokens), width))
        fill(x)
        return x

    def send(self, x: Tensor, take: Callable[[Tensor], None]) -> None:
        take(x)

    def kv_memory(self, shape: KVShape, pages: int) -> Tensor:
        size = (shape.layers, pages, 2, shape.heads, PAGE_TOKENS, shape.head_size)
        return torch.empty(size, dtype=self.dtype, device=self.device)

    def compile(
        self, forward: Callable[[PagedBatch], Tensor | None], kv_memory: Tensor, limits: PlanLimits
    ) -> "EagerProgram":
        return EagerProgram(forward, kv_memory, self)

    def _sum_squares(self, squares: Tensor, group: Group) -> Tensor:
        return self.reduce(squares, group)

    def _floats(self, weight: Weight) -> Tensor:
        return to_torch(weight.dequantize()).to(self.device).to(self.dtype)


class EagerProgram:
    def __init__(
        self,
        forward: Callable[[PagedBatch], Tensor | None],
        kv_memory: Tensor,
        backend: TorchBackend,
    ) -> None:
        self._forward, self._kv_memory, self._backend = forward, kv_memory, backend

    @torch.no_grad()
    def run(self, plan: Plan) -> TorchLogits | None:
        self._backend.sort_by_adapter(plan)
        logits = self._forward(PagedBatch(plan, self._kv_memory))
        return None if logits is None else TorchLogits(logits)

    def draft_bytes(self) -> int:
        return 0

    def build_draft(self, start: int = 0, end: int = 100) -> None:
        raise ValueError("only the native back end has 4-bit draft weights")
