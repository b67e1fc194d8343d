"""Each operator appends its kernel calls to the tape that is being recorded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpt3dist.ops.interface import Activation, Attention, Group, KVShape, Limits, Norm
from gpt3dist.ops.native import abi
from gpt3dist.ops.native.abi import PAD, Format, NormKind, Op, OpKind, round_up
from gpt3dist.ops.native.library import Engine
from gpt3dist.ops.native.memory import Bytes, allocate
from gpt3dist.ops.native.program import SPARE_PAGES, NativeProgram, Recording
from gpt3dist.ops.native.tape import Rows
from gpt3dist.ops.native.weights import FORMATS, Packed, Packer, address, padded_vector, source_of
from gpt3dist.ops.plan import PAGE_TOKENS
from gpt3dist.ops.reference.transfer import to_torch
from gpt3dist.ops.weight import Array, Weight


class KVMemory(NamedTuple):
    """[pages, layers, heads, keys and values]: a page that is not used is not touched."""

    memory: Bytes
    pages: int
    page_bytes: int
    layer_bytes: int


class NativeBackend:
    name = "native"
    device = torch.device("cpu")
    _recording: Recording

    def __init__(
        self,
        dtype: torch.dtype = torch.float32,
        quantize: str | None = None,
        engine: Engine | None = None,
    ) -> None:
        self.dtype, self.quantize, self.engine = dtype, quantize, engine or Engine()
        self._packer = Packer(self.engine, Format.I8 if quantize else FORMATS[dtype])
        self._kv_dtype = torch.bfloat16 if quantize else dtype

    def matrix(self, parts: Sequence[Weight], *, gated: bool = False, chunk: int = 0) -> Packed:
        return self._packer.pack(parts, gated, chunk)

    def table(self, weight: Weight, *, head: bool) -> Packed | Tensor:
        if head:
            packed = self._packer.pack([weight])
            if self._packer.rounds and weight.format == "float":
                self._packer.float_head = weight
            return packed
        values = to_torch(weight.dequantize())
        return torch.empty(values.shape, dtype=self.dtype, device="cpu").copy_(values)

    def vector(self, values: Array) -> Tensor:
        return padded_vector(values)

    def embedding(self, batch: KVMemory, table: Packed | Tensor, first: int) -> Rows:
        return self._lookup(Op(OpKind.WORDS, first_id=first), table)

    def position_embedding(self, batch: KVMemory, table: Tensor) -> Rows:
        return self._lookup(Op(OpKind.POSITIONS), table)

    def linear(
        self, x: Rows, matrix: Packed, bias: Tensor | None, activation: Activation | None
    ) -> Rows:
        return self._product(x, self._recording.weights(matrix), bias, activation)

    def partial_linear(self, x: Rows, matrix: Packed) -> Rows:
        return self.linear(x, matrix, None, None)

    def reduce(self, partial: Rows, group: Group) -> Rows:
        return partial if group.size == 1 else self._recording.sum(partial, group)

    def add_norm(
        self, update: Rows, bias: Tensor | None, residual: Rows | None, norm: Norm | None
    ) -> tuple[Rows, Rows]:
        return self._add_norm(update, bias, residual, _norm(norm))

    def attention(self, batch: KVMemory, qkv: Rows, spec: Attention, outputs_only: bool) -> Rows:
        first_head = np.searchsorted(spec.kv_of_head, range(spec.kv_heads + 1)).astype(np.int32)
        self._recording.tape.keep.append(first_head)
        attention = abi.Attention(
            memory=batch.memory.ctypes.data + spec.layer * batch.layer_bytes,
            page_stride=batch.page_bytes,
            first_head=first_head.ctypes.data,
            query_norm=_norm(spec.query_norm),
            key_norm=_norm(spec.key_norm),
            scale=spec.scale,
            format=FORMATS[self._kv_dtype],
            head_size=spec.head_size,
            kv_heads=spec.kv_heads,
            window=spec.window,
        )
        if spec.rotation:
            table, attention.interleaved = spec.rotation
            attention.rotation, attention.pairs = table.data_ptr(), table.shape[-1]
        out = Rows(len(spec.kv_of_head) * spec.head_size, outputs_only)
        op = Op(OpKind.ATTENTION, attention=attention)
        self._recording.tape.add(op, {"input": qkv.floats()}, out=out)
        return out

    def take_outputs(self, batch: KVMemory, x: Rows) -> Rows:
        out = Rows(x.width, True)
        self._recording.tape.add(Op(OpKind.TAKE_OUTPUTS), {"input": x.floats()}, out=out)
        return out

    def logits(self, x: Rows, table: Packed, group: Group, sizes: Sequence[int]) -> Rows:
        real = table.as_head or table
        if self._recording.observes(x, real):
            return x
        head = self._recording.weights(real)
        centred, bias = self._centred(x, head)
        part = self._product(centred, head, bias, None)
        if head is not real:
            centred, bias = self._centred(x, real)
            op = Op(OpKind.REFINE, matrix=real.matrix, bias=address(bias))
            self._recording.tape.add(op, {"input": centred.floats()}, out=part)
        return self._recording.gather(part, group, sizes)

    def receive(self, batch: KVMemory, width: int, fill: Callable[[Tensor], None]) -> Rows:
        x = Rows(width, False)
        slot = x.floats()
        self._recording.tape.add(lambda plan: fill(slot.tensor(plan)), {}, out=x)
        return x

    def send(self, x: Rows, take: Callable[[Tensor], None]) -> None:
        slot = x.floats()
        self._recording.tape.add(lambda plan: take(slot.tensor(plan)), {"input": slot})

    def page_bytes(self, shape: KVShape) -> int:
        # An odd number of heads apart, one head's pages fall into different cache sets.
        return (shape.layers * shape.heads | 1) * self._head_bytes(shape)

    def kv_memory(self, shape: KVShape, pages: int) -> KVMemory:
        size = self.page_bytes(shape)
        memory = allocate((pages + SPARE_PAGES) * size)
        return KVMemory(memory, pages, size, shape.heads * self._head_bytes(shape))

    def compile(
        self, forward: Callable[[KVMemory], Rows | None], kv_memory: KVMemory, limits: Limits
    ) -> NativeProgram:
        def record(recording: Recording) -> None:
            self._recording = recording
            recording.tape.keep += [forward, kv_memory]
            forward(kv_memory)
            del self._recording

        return NativeProgram(self.engine, self._packer, record, limits, kv_memory.pages)

    def _head_bytes(self, shape: KVShape) -> int:
        return 2 * PAGE_TOKENS * round_up(shape.head_size, PAD) * self._kv_dtype.itemsize

    def _centred(self, x: Rows, head: Packed) -> tuple[Rows, Tensor | None]:
        """A head's input and bias."""
        if head.centre is None:
            return x, None
        shift, gain, product = head.centre
        return self._add_norm(x, shift, None, abi.Norm(address(gain)))[0], product

    def _lookup(self, op: Op, table: Packed | Tensor) -> Rows:
        if isinstance(table, Packed):
            op.matrix, width, table.looked_up = table.matrix, table.matrix.inputs, True
        else:
            op.table, width = source_of(Weight("float", table)), table.shape[1]
        out = Rows(width, False)
        self._recording.tape.add(op, {}, out=out)
        return out

    def _product(
        self, x: Rows, weights: Packed, bias: Tensor | None, activation: Activation | None
    ) -> Rows:
        matrix = weights.matrix
        if matrix.format in (Format.I8, Format.I4):
            kind = Format.I8
        elif matrix.format == Format.BF16 and self.engine.kernels.bf16_inputs:
            kind = Format.BF16
        else:
            kind = Format.F32
        op = Op(OpKind.LINEAR, abi.ACTIVATIONS.index(activation), matrix=matrix, bias=address(bias))
        out = Rows(matrix.outputs, x.outputs_only, exact=bool(matrix.exact))
        self._recording.tape.add(op, {"input": x.encode(kind, matrix)}, out=out)
        return out

    def _add_norm(
        self, update: Rows, bias: Tensor | None, residual: Rows | None, norm: abi.Norm
    ) -> tuple[Rows, Rows]:
        out, total = (Rows(update.width, update.outputs_only) for _ in range(2))
        reads = {"input": update.floats(), "residual": residual.floats() if residual else None}
        op = Op(OpKind.ADD_NORM, bias=address(bias), norm=norm)
        self._recording.tape.add(op, reads, out=out, total=total)
        return out, total


def _norm(norm: Norm | None) -> abi.Norm:
    if norm is None:
        return abi.Norm()
    kind = NormKind.RMS if norm.rms else NormKind.LAYER
    return abi.Norm(address(norm.weight), address(norm.bias), norm.epsilon, kind)
