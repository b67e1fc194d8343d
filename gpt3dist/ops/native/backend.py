"""Each operator appends its kernel calls to the tape that is being recorded."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpt3dist.ops.capabilities import CAPABILITIES
from gpt3dist.ops.experts import Experts
from gpt3dist.ops.interface import (
    ACTIVATIONS,
    PLAIN_HEAD,
    Activation,
    Attention,
    Group,
    Head,
    HeadsNorm,
    KVShape,
    Norm,
    PlanLimits,
    SingleRank,
)
from gpt3dist.ops.lora import LoraShape
from gpt3dist.ops.native import abi
from gpt3dist.ops.native.abi import FORMATS, Format, NormKind, Op, OpKind
from gpt3dist.ops.native.experts import pack_experts, record_experts
from gpt3dist.ops.native.library import ThreadPool
from gpt3dist.ops.native.lora import NativeLoraBank, NativeLoraState
from gpt3dist.ops.native.memory import Bytes, allocate
from gpt3dist.ops.native.program import SPARE_PAGES, NativeProgram, Recording
from gpt3dist.ops.native.stored import address, stored_matrix
from gpt3dist.ops.native.tape import Rows, Slot
from gpt3dist.ops.native.weights import (
    Packed,
    Packer,
    copy_table,
    padded_vector,
)
from gpt3dist.ops.weight import Array, Weight

_NATIVE = CAPABILITIES["native"]
_ONE_RANK = SingleRank()


class KVMemory(NamedTuple):
    """[pages, layers, heads, keys and values]: a page that is not used is not touched."""

    memory: Bytes
    pages: int
    page_bytes: int
    layer_bytes: int


class NativeBackend:
    _recording: Recording

    def __init__(
        self, dtype: str = "float32", quantize: str | None = None, pool: ThreadPool | None = None
    ) -> None:
        self.dtype, self.quantize, self.pool = dtype, quantize, pool or ThreadPool()
        kind = Format.I8 if quantize else FORMATS[np.dtype(dtype)]
        self._packer = Packer(self.pool, kind, quantize)
        self._fp32_packer = Packer(self.pool, Format.F32)
        self._lora = NativeLoraState()

    def matrix(self, parts: Sequence[Weight], *, gated: bool = False, chunk: int = 0) -> Packed:
        return self._packer.pack(parts, gated, chunk)

    @property
    def packer(self) -> Packer:
        return self._packer

    def expert_matrix(
        self, parts: Sequence[Weight], count: int, *, gated: bool, chunk: int
    ) -> list[Packed]:
        return pack_experts(self._packer, parts, count, gated, chunk)

    def router_matrix(self, weight: Weight) -> Packed:
        return self._fp32_packer.pack([weight])

    def table(self, weight: Weight, *, head: bool) -> Packed | np.ndarray:
        packed = self._packer.pack_table(weight, head)
        return packed or copy_table(weight, self.dtype, self.pool.threads)

    def vector(self, values: Array) -> np.ndarray:
        return padded_vector(values)

    def empty(self, shape: tuple[int, ...]) -> np.ndarray:
        return allocate(4 * math.prod(shape)).view(np.float32).reshape(shape)

    def from_numpy(self, values: np.ndarray) -> np.ndarray:
        return values

    def embedding(self, batch: KVMemory, table: Packed | np.ndarray, first: int) -> Rows:
        return self._lookup(Op(OpKind.WORDS, first_id=first), table)

    def position_embedding(self, batch: KVMemory, table: Packed | np.ndarray) -> Rows:
        return self._lookup(Op(OpKind.POSITIONS), table)

    def linear(
        self, x: Rows, matrix: Packed, bias: np.ndarray | None, activation: Activation | None
    ) -> Rows:
        return self._matmul(x, self._recording.weights(matrix), bias, activation)

    def partial_linear(self, x: Rows, matrix: Packed) -> Rows:
        return self.linear(x, matrix, None, None)

    def row_parallel(self, x: Rows, matrix: Packed, group: Group) -> Rows:
        return self.reduce(self.partial_linear(x, matrix), group)

    def experts(self, x: Rows, layer: Experts) -> Rows:
        self._recording.has_experts = True
        kind = self._input_format(layer.routed.up[0].matrix)
        banks = filter(None, (layer.routed, layer.shared))
        self._recording.observe_input(x, [expert for bank in banks for expert in bank.up])
        return record_experts(self._recording.tape, x, layer, kind, self._recording.calibrating)

    def lora_bank(self, shape: LoraShape) -> NativeLoraBank:
        # The factors of a float16 model stay fp32, since a trained B is often below its range.
        dtype = "bfloat16" if self.quantize or self.dtype == "bfloat16" else "float32"
        return NativeLoraBank(shape, np.dtype(dtype), self.pool.kernels, self._lora)

    def lora_active(self) -> bool:
        return self._recording.adapted

    def lora_linear(
        self,
        x: Rows,
        matrix: Packed,
        bias: np.ndarray | None,
        activation: Activation | None,
        bank: NativeLoraBank,
        outputs_only: bool,
    ) -> Rows:
        return self._matmul(x, self._recording.weights(matrix), bias, activation, bank)

    def lora_row_parallel(
        self, x: Rows, matrix: Packed, bank: NativeLoraBank, group: Group, outputs_only: bool
    ) -> Rows:
        return self.reduce(
            self._matmul(x, self._recording.weights(matrix), None, None, bank, group), group
        )

    def reduce(self, partial: Rows, group: Group) -> Rows:
        if group.size == 1:
            return partial
        return self._recording.collectives.all_reduce(self._recording.tape, partial, group)

    def add_norm(
        self,
        update: Rows,
        bias: np.ndarray | None,
        residual: Rows | None,
        norm: Norm | None,
        scale: float = 1.0,
    ) -> tuple[Rows, Rows]:
        return self._add_norm(update, bias, residual, _norm(norm), scale)

    def normalize(self, x: Rows, bias: np.ndarray | None, norm: Norm) -> Rows:
        return self.add_norm(x, bias, None, norm)[0]

    def norm_across_heads(self, qkv: Rows, spec: HeadsNorm, group: Group) -> Rows:
        attention = abi.Attention(
            query_norm=_norm(spec.query),
            key_norm=_norm(spec.key),
            head_size=spec.head_size,
            kv_heads=len(spec.kv_heads),
        )
        queries = spec.heads.start, len(spec.heads), spec.total_heads
        heads = abi.HeadsNorm(*queries, spec.kv_heads.start, spec.copied_kv_heads)
        squares = Rows(spec.total_heads + spec.total_kv_heads, False)
        op = Op(OpKind.HEAD_SQUARES, attention=attention, heads=heads)
        self._recording.tape.add(op, {"input": qkv.floats()}, out=squares)
        op = Op(OpKind.NORM_ACROSS_HEADS, attention=attention, heads=heads)
        return self._elementwise(op, qkv, self.reduce(squares, group))

    def clamp(self, x: Rows, limit: float) -> Rows:
        return self._elementwise(Op(OpKind.CLAMP, factor=limit), x)

    def attention(
        self,
        batch: KVMemory,
        qkv: Rows,
        spec: Attention,
        outputs_only: bool,
        gate: Rows | None = None,
    ) -> Rows:
        first_head = np.searchsorted(spec.kv_of_head, range(spec.kv_heads + 1)).astype(np.int32)
        self._recording.tape.keep.append(first_head)
        attention = abi.Attention(
            memory=batch.memory.ctypes.data + spec.layer * batch.layer_bytes,
            page_stride=batch.page_bytes,
            first_head=first_head.ctypes.data,
            query_norm=_norm(spec.query_norm),
            key_norm=_norm(spec.key_norm),
            scale=spec.scale,
            format=FORMATS[np.dtype(_NATIVE.kv_dtype(self.dtype, self.quantize))],
            head_size=spec.head_size,
            kv_heads=spec.kv_heads,
            window=spec.window,
            kv_group=spec.kv_group,
        )
        if spec.rotation:
            table, attention.interleaved = spec.rotation
            attention.rotation, attention.pairs = address(table), table.shape[-1]
        out = Rows(len(spec.kv_of_head) * spec.head_size, outputs_only)
        scores = abi.ScoreAdjustments(sinks=address(spec.sinks), softcap=spec.softcap)
        if spec.alibi:
            slopes, scores.alibi_scale, scores.alibi_bf16 = spec.alibi
            scores.slopes = address(slopes)
        op = Op(OpKind.ATTENTION, attention=attention, scores=scores)
        reads = {"input": qkv.floats(), "residual": gate.floats() if gate else None}
        self._recording.tape.add(op, reads, out=out)
        return out

    def take_outputs(self, batch: KVMemory, x: Rows) -> Rows:
        out = Rows(x.width, True)
        self._recording.tape.add(Op(OpKind.TAKE_OUTPUTS), {"input": x.floats()}, out=out)
        return out

    def logits(
        self, x: Rows, table: Packed, group: Group, sizes: Sequence[int], head: Head = PLAIN_HEAD
    ) -> Rows:
        if head.scale != 1:
            x = self.add_norm(x, None, None, None, head.scale)[0]
        real = table.as_head or table
        if self._recording.observes(x, real):
            return x
        weights = self._recording.weights(real)
        calibrated, bias = self._calibrated(x, weights, head.bias)
        part = self._matmul(calibrated, weights, bias, None)
        if weights is not real:  # a draft's best logits are recomputed with the real head
            calibrated, bias = self._calibrated(x, real, head.bias)
            op = Op(OpKind.REFINE, matrix=real.matrix, bias=address(bias))
            self._recording.tape.add(op, {"input": calibrated.floats()}, out=part)
        if head.softcap:
            op = Op(OpKind.SOFTCAP, factor=head.softcap)
            self._recording.tape.add(op, {"input": part.floats()}, out=part)
        self._recording.collectives.all_gather(self._recording.tape, part, group, sizes)
        return part

    def receive(self, batch: KVMemory, width: int, fill: Callable[[np.ndarray], None]) -> Rows:
        x = Rows(width, False)
        slot = x.floats()
        self._recording.tape.add(lambda plan: fill(slot.array(plan)), {}, out=x)
        return x

    def send(self, x: Rows, take: Callable[[np.ndarray], None]) -> None:
        slot = x.floats()
        self._recording.tape.add(lambda plan: take(slot.array(plan)), {"input": slot})

    def kv_memory(self, shape: KVShape, pages: int) -> KVMemory:
        size = _NATIVE.page_bytes(shape, self.dtype, self.quantize)
        head_bytes = _NATIVE.kv_head_bytes(shape.head_size, self.dtype, self.quantize)
        memory = allocate((pages + SPARE_PAGES) * size, small_end=SPARE_PAGES * size)
        return KVMemory(memory, pages, size, shape.heads * head_bytes)

    def compile(
        self, forward: Callable[[KVMemory], Rows | None], kv_memory: KVMemory, limits: PlanLimits
    ) -> NativeProgram:
        def record(recording: Recording) -> None:
            self._recording = recording
            recording.tape.keep += [forward, kv_memory]
            forward(kv_memory)
            del self._recording

        return NativeProgram(self.pool, self._packer, record, limits, kv_memory.pages, self._lora)

    def _calibrated(
        self, x: Rows, head: Packed, bias: np.ndarray | None
    ) -> tuple[Rows, np.ndarray | None]:
        """A head's input and bias."""
        if head.calibration is None:
            return x, bias
        shift, gain, mean_logits = head.calibration
        if bias is not None:
            outputs = head.matrix.outputs
            mean_logits = padded_vector(mean_logits[:outputs] + bias[:outputs])
            self._recording.tape.keep.append(mean_logits)
        return self._add_norm(x, shift, None, abi.Norm(address(gain)))[0], mean_logits

    def _elementwise(self, op: Op, x: Rows, other: Rows | None = None) -> Rows:
        out = Rows(x.width, x.outputs_only)
        reads = {"input": x.floats(), "residual": other.floats() if other else None}
        self._recording.tape.add(op, reads, out=out)
        return out

    def _lookup(self, op: Op, table: Packed | np.ndarray) -> Rows:
        if isinstance(table, Packed):
            op.matrix, width, table.looked_up = table.matrix, table.matrix.inputs, True
        else:
            op.table, width = stored_matrix(table), table.shape[1]
        out = Rows(width, False)
        self._recording.tape.add(op, {}, out=out)
        return out

    def _input_format(self, matrix: abi.Matrix) -> Format:
        if matrix.format in (Format.I8, Format.I4, Format.COMPRESSED):
            return Format.I8
        bf16 = matrix.format == Format.BF16 and self.pool.kernels.bf16_inputs
        return Format.BF16 if bf16 else Format.F32

    def _matmul(
        self,
        x: Rows,
        weights: Packed,
        bias: np.ndarray | None,
        activation: Activation | None,
        bank: NativeLoraBank | None = None,
        group: Group = _ONE_RANK,
    ) -> Rows:
        matrix, kind = weights.matrix, self._input_format(weights.matrix)
        scaled = x
        if weights.input_scales is not None:
            scaled, _ = self._add_norm(x, None, None, abi.Norm(address(weights.input_scales)))
        self._recording.observe_input(scaled, [weights])
        code = ACTIVATIONS[activation].native_code if activation else 0
        op = Op(OpKind.LINEAR, code, matrix=matrix, bias=address(bias))
        out = Rows(matrix.outputs, x.outputs_only, exact=bool(matrix.exact))
        reads: dict[str, Slot | None] = {"input": scaled.encode(kind, matrix)}
        if bank:  # A x has its own small all-reduce, since B times a rank's term would round
            shrunk = self.reduce(bank.shrink(self._recording.tape, x, kind, matrix), group)
            reads["residual"] = bank.expand(op, shrunk, group)
        self._recording.tape.add(op, reads, out=out)
        return out

    def _add_norm(
        self,
        update: Rows,
        bias: np.ndarray | None,
        residual: Rows | None,
        norm: abi.Norm,
        scale: float = 1.0,
    ) -> tuple[Rows, Rows]:
        out, total = (Rows(update.width, update.outputs_only) for _ in range(2))
        reads = {"input": update.floats(), "residual": residual.floats() if residual else None}
        op = Op(OpKind.ADD_NORM, factor=0 if scale == 1 else scale, bias=address(bias), norm=norm)
        self._recording.tape.add(op, reads, out=out, total=total)
        return out, total


def _norm(norm: Norm | None) -> abi.Norm:
    if norm is None:
        return abi.Norm()
    kind = NormKind.RMS if norm.rms else NormKind.LAYER
    return abi.Norm(address(norm.weight), address(norm.bias), norm.epsilon, kind)
