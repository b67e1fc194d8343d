"""Weights in the layouts that the kernels read."""

from collections.abc import Sequence
from ctypes import byref
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpt3dist.ops.native import abi
from gpt3dist.ops.native.abi import Format, round_up
from gpt3dist.ops.native.library import Engine, check, library
from gpt3dist.ops.native.memory import Arena, Bytes
from gpt3dist.ops.reference.int8 import run_length
from gpt3dist.ops.reference.transfer import to_torch
from gpt3dist.ops.weight import Weight

FORMATS = {
    torch.float32: Format.F32,
    torch.float16: Format.F16,
    torch.bfloat16: Format.BF16,
    torch.int8: Format.I8,
}
# Inputs that share a scale, unless a row-parallel layer's chunks decide. Long runs are faster, and
# rotation is what lets int8 afford them.
INT8_RUN = 128
_ROTATED_RUN = 1024
# The closer a draft is to the real weights in size, the more its scales' bytes count.
_DRAFT_RUN = {Format.F32: 32, Format.F16: 64, Format.BF16: 64, Format.I8: 128}
_SLACK = 128  # floats that a kernel may read past the end of a vector


def padded_vector(values: Tensor | np.ndarray) -> Tensor:
    vector = torch.zeros(len(values) + _SLACK, dtype=torch.float32, device="cpu")
    vector[: len(values)] = to_torch(values).detach()
    return vector


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def source_of(weight: Weight) -> abi.Source:
    values, scale = weight.values, weight.scales
    kind = FORMATS[values.dtype]
    return abi.Source(values.data_ptr(), address(scale), *values.stride(), kind, len(values))


class Centre(NamedTuple):
    """A rounded head reads (x - mean) * gain, and adds `product`, the mean's exact logits.

    GPT-2's last hidden state has a few huge, nearly constant channels, which would otherwise
    multiply the rounding errors of their weights.
    """

    shift: Tensor  # -mean
    gain: Tensor
    product: Tensor


@dataclass(eq=False)
class Packed:
    matrix: abi.Matrix
    memory: Bytes = field(repr=False)
    centre: Centre | None = None
    looked_up: bool = False  # it is the embedding
    as_head: "Packed | None" = None  # a copy, if centring has had to change the weights
    draft: "Packed | None" = None


class Packer:
    def __init__(self, engine: Engine, kind: Format) -> None:
        self._engine, self._format, self._arena = engine, kind, Arena()
        self.rounds = kind == Format.I8  # the weights lose enough that the head needs a centre
        self.float_head: Weight | None = None  # kept until then

    def pack(self, parts: Sequence[Weight], gated: bool = False, chunk: int = 0) -> Packed:
        outputs = sum(len(part.values) for part in parts) // (2 if gated else 1)
        int8 = self._format == Format.I8
        self.rounds |= (
            self._format == Format.BF16 and to_torch(parts[0].values).dtype == torch.float32
        )
        rotated = int8 and any(part.format == "float" for part in parts)  # stored levels stay
        shape = outputs, parts[0].values.shape[1]
        longest = _ROTATED_RUN if rotated else INT8_RUN if int8 else shape[1]
        run = chunk or round_up(max(min(longest, shape[1]), 1), abi.PAD)
        packed = self._allocate(
            abi.Matrix(None, self._format, *shape, run, chunk > 0, gated, rotated)
        )
        self._fill(packed, parts)
        return packed

    def centre(self, head: Packed, hidden: np.ndarray) -> None:
        """Centre a head on sample rows of its input."""
        if self.float_head is None:
            return
        target, gain = head, np.ones_like(hidden[0])
        if self._format == Format.I8:
            gain = _balancing_gain(hidden)
            # The embedding's bits must not depend on a sample that only the last stage sees.
            if head.looked_up:
                target = head.as_head = self._allocate(abi.Matrix.from_buffer_copy(head.matrix))
        target.centre = self._fill(target, [self.float_head], hidden.mean(0), gain)

    def is_balanced(self, head: Packed) -> bool:
        return head.centre is not None and self._format == Format.I8

    def draft(self, real: Packed, hidden: np.ndarray | None = None) -> Packed:
        """A 4-bit copy. A head that is not balanced yet needs the same sample rows."""
        draft = self._allocate(_draft_layout(real.matrix))
        if hidden is None:
            draft.centre = real.centre
            self._fill(draft, real)
            return draft
        draft.centre = self._fill(draft, real, hidden.mean(0), _balancing_gain(hidden))
        if real.centre and draft.centre:
            draft.centre = draft.centre._replace(product=real.centre.product)
        return draft

    def draft_bytes(self, real: Packed) -> int:
        return self._bytes(_draft_layout(real.matrix))

    def _bytes(self, matrix: abi.Matrix) -> int:
        return library().g3_matrix_bytes(byref(self._engine.kernels), byref(matrix))

    def _allocate(self, matrix: abi.Matrix) -> Packed:
        memory = self._arena.allocate(self._bytes(matrix))
        matrix.data = memory.ctypes.data
        return Packed(matrix, memory)

    def _fill(
        self,
        target: Packed,
        origin: Sequence[Weight] | Packed,
        mean: np.ndarray | None = None,
        gain: np.ndarray | None = None,
    ) -> Centre | None:
        packed = byref(origin.matrix) if isinstance(origin, Packed) else None
        parts = [] if isinstance(origin, Packed) else [_readable(part) for part in origin]
        sources = (abi.Source * len(parts))(*map(source_of, parts))
        vectors: list[Tensor | None] = [None] * 3
        centre = None
        if mean is not None and gain is not None:
            product = padded_vector(np.zeros(round_up(target.matrix.outputs, _SLACK)))
            vectors = [padded_vector(gain), padded_vector(mean), product]
            centre = Centre(padded_vector(-mean), padded_vector(1 / gain), product)
        arguments = byref(target.matrix), sources, len(parts), packed, *map(address, vectors)
        check(library().g3_pack(self._engine.handle, *arguments))
        return centre


def _balancing_gain(hidden: np.ndarray) -> np.ndarray:
    """Shares each channel's spread evenly between the inputs and the weights."""
    spread = hidden.std(0)
    return np.sqrt(np.maximum(spread / (np.median(spread) + 1e-20), 0.1))


def _readable(weight: Weight) -> Weight:
    values, scale = to_torch(weight.values), weight.scales
    return Weight(
        weight.format,
        values.cpu() if values.dtype in FORMATS else values.to("cpu", torch.float32),
        None if scale is None else to_torch(scale).to("cpu", torch.float32).contiguous(),
    )


def _draft_layout(real: abi.Matrix) -> abi.Matrix:
    """A draft only proposes, so its sums need not be exact."""
    run = run_length(real.run if real.exact else 0, _DRAFT_RUN[Format(real.format)])
    return abi.Matrix(None, Format.I4, real.outputs, real.inputs, run, 0, real.gated, True)
