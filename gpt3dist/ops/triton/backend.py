"""Operators on a GPU. Weights are held, looked up and summed over ranks as in the reference."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpt3dist.ops.interface import (
    Activation,
    Attention,
    Batch,
    Group,
    KVShape,
    Limits,
    Norm,
    Weight,
)
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.ops.reference.int8 import Int8Matrix
from gpt3dist.ops.triton.attention import attend
from gpt3dist.ops.triton.kv import write_kv
from gpt3dist.ops.triton.language import INTERPRETED
from gpt3dist.ops.triton.norm import add_norm
from gpt3dist.ops.triton.product import product
from gpt3dist.ops.triton.program import GraphProgram


class TritonBackend(TorchBackend):
    """Residuals, partial sums and logits are fp32; other activations have the weights' type."""

    name = "triton"
    _group: Group  # known once the model has run

    def __init__(
        self,
        dtype: torch.dtype = torch.float32,
        quantize: str | None = None,
        device: torch.device | str = "cuda",
    ) -> None:
        super().__init__(dtype, quantize, device)
        _check_device(self.device)
        self.activations = torch.float32 if quantize else dtype
        self.programs = 4  # attention splits contexts until it has about this many programs
        if self.device.type == "cuda":
            self.programs *= torch.cuda.get_device_properties(self.device).multi_processor_count
        self._capturable = True  # until the model does something that a graph cannot record

    def matrix(
        self, parts: Sequence[Weight], *, gated: bool = False, chunk: int = 0
    ) -> Tensor | Int8Matrix:
        matrix = super().matrix(parts, gated=gated, chunk=chunk)
        if isinstance(matrix, Int8Matrix):  # the kernel reads one run's scales at a time
            matrix.scales = matrix.scales.T.contiguous().T
        return matrix

    def linear(
        self,
        x: Tensor,
        matrix: Tensor | Int8Matrix,
        bias: Tensor | None,
        activation: Activation | None,
    ) -> Tensor:
        return product(x, matrix, bias, activation, self.activations)

    def partial_linear(self, x: Tensor, matrix: Tensor | Int8Matrix) -> Tensor:
        return product(x, matrix, None, None, torch.float32)

    def reduce(self, partial: Tensor, group: Group) -> Tensor:
        self._capturable &= group.capturable
        self._group = group
        return super().reduce(partial, group)

    def add_norm(
        self, update: Tensor, bias: Tensor | None, residual: Tensor | None, norm: Norm | None
    ) -> tuple[Tensor, Tensor]:
        return add_norm(update, bias, residual, norm, self.activations)

    def attention(self, batch: Batch, qkv: Tensor, spec: Attention, outputs_only: bool) -> Tensor:
        context = qkv  # which has no columns on a rank with no heads
        if spec.kv_of_head:
            queries = write_kv(batch, qkv, spec)
            context = attend(batch, queries, spec, self.activations, self.programs)
        return self.take_outputs(batch, context) if outputs_only else context

    def take_outputs(self, batch: Batch, x: Tensor) -> Tensor:
        return x if len(batch.outputs) == len(x) else x.index_select(0, batch.outputs)

    def logits(self, x: Tensor, table: Tensor, group: Group, sizes: Sequence[int]) -> Tensor:
        return group.all_gather(self.partial_linear(x, table), sizes, dim=1)

    def receive(self, batch: Batch, width: int, fill: Callable[[Tensor], None]) -> Tensor:
        self._capturable = False
        return super().receive(batch, width, fill)

    def send(self, x: Tensor, take: Callable[[Tensor], None]) -> None:
        self._capturable = False
        super().send(x, take)

    def kv_memory(self, shape: KVShape, pages: int) -> Tensor:
        """With a spare page at the end, for the rows that pad a step to its bucket."""
        return super().kv_memory(shape, pages + 1)

    def compile(  # type: ignore[override]
        self, forward: Callable[[Batch], Tensor | None], kv_memory: Tensor, limits: Limits
    ) -> GraphProgram:
        return GraphProgram(
            forward, kv_memory, limits, lambda: self._capturable, lambda: self._group
        )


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
