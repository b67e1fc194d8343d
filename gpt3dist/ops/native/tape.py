"""A forward pass recorded as kernel calls, with buffers assigned once it is complete."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from gpt3dist.ops.interface import PlanLimits
from gpt3dist.ops.native import abi
from gpt3dist.ops.native.abi import GROUP_INFO_BYTES, PAD, Format, OpKind, round_up
from gpt3dist.ops.native.memory import Bytes, allocate
from gpt3dist.ops.plan import Plan

HostCall = Callable[[Plan], None]  # Python that runs between two native calls
_ELEMENT_BYTES = {Format.F32: 4, Format.BF16: 2, Format.I8: 1, Format.F64: 8}
_WRITE_ANY_FORM = OpKind.LINEAR, OpKind.LORA_EXPAND, OpKind.ATTENTION


@dataclass(eq=False)
class Slot:
    """A buffer of activations in one format."""

    width: int
    outputs_only: bool  # it has a row for each output of the plan, not for each token
    format: Format = Format.F32
    group_size: int = 0  # 0 for the whole row
    hadamard: bool = False
    gain: int | None = None  # this and `order` are addresses; see Matrix in csrc/api.h
    order: int | None = None
    outlier: bool = False  # each row ends with one; see csrc/kernels/outlier.h
    memory: Bytes | None = None
    row_bytes: int = 0  # when it is a part of wider rows

    @property
    def stride(self) -> int:
        # An odd number of cache lines spreads a tile's rows over the cache's sets. The last line
        # leaves room for an outlier.
        return self.row_bytes or round_up(self._used_bytes, 128) + 64

    @property
    def _used_bytes(self) -> int:
        groups = -(-self.width // self._group_size)
        size = groups * round_up(self._group_size, PAD) * _ELEMENT_BYTES[self.format]
        return size + (groups * GROUP_INFO_BYTES if self.format == Format.I8 else 0)

    @property
    def _group_size(self) -> int:
        return self.group_size or round_up(max(self.width, 1), PAD)

    def buffer(self) -> abi.Buffer:
        data = None if self.memory is None else self.memory.ctypes.data
        layout = self.format, self.width, self._group_size, self.outputs_only
        outlier = self._used_bytes if self.outlier else 0
        return abi.Buffer(data, self.stride, *layout, outlier, self.hadamard, self.gain, self.order)

    def array(self, plan: Plan) -> np.ndarray:
        """A view of this step's float rows."""
        assert self.memory is not None
        rows = len(plan.outputs) if self.outputs_only else plan.rows
        kind = np.float64 if self.format == Format.F64 else np.float32
        strides = self.stride, _ELEMENT_BYTES[self.format]
        return np.ndarray((rows, self.width), kind, self.memory, 0, strides)


class Rows:
    """A value on the tape. It is no array, so a stray array operation raises.

    Any number of operators may read it. Each asks for the form that it needs, plain floats or a
    matmul's input format, and those that ask for the same form share a slot.
    """

    __slots__ = ("encoded", "exact", "outputs_only", "plain", "width")

    def __init__(self, width: int, outputs_only: bool, exact: bool = False) -> None:
        self.width, self.outputs_only = width, outputs_only
        self.exact = exact  # a partial sum that can be written as fp64 integers
        self.plain: Slot | None = None
        self.encoded: dict[tuple[object, ...], Slot] = {}

    def floats(self) -> Slot:
        self.plain = self.plain or Slot(self.width, self.outputs_only)
        return self.plain

    def encode(self, kind: Format, matrix: abi.Matrix) -> Slot:
        form = input_form(kind, matrix)
        return self.encoded.setdefault(form, Slot(self.width, self.outputs_only, *form))


def input_form(
    kind: Format, matrix: abi.Matrix
) -> tuple[Format, int, bool, int | None, int | None, bool]:
    """The fields of the Slot that a matmul reads, from `format` on."""
    # No rank has the whole row of an exact matrix. Under 4 bits, the weights' own error prevails.
    outlier = matrix.format == Format.I8 and bool(matrix.hadamard) and not matrix.exact
    return kind, matrix.group_size, bool(matrix.hadamard), matrix.gain, matrix.order, outlier


@dataclass
class _Call:
    """The keys of `reads` and `writes` name buffers of `abi.Op`."""

    action: abi.Op | HostCall
    reads: dict[str, Slot]
    writes: dict[str, Slot]


class BufferPool:
    """Activation buffers, which all the programs of a rank share."""

    def __init__(self, limits: PlanLimits) -> None:
        self.limits = limits
        self._blocks: dict[int, list[Bytes]] = defaultdict(list)

    def take(self, stride: int, busy: set[int]) -> Bytes:
        blocks = self._blocks[stride]
        block = next((block for block in blocks if id(block) not in busy), None)
        if block is None:
            blocks.append(block := allocate(stride * (self.limits.rows + 1)))
        return block


class Tape:
    def __init__(self) -> None:
        self.keep: list[Any] = []  # whatever the calls point into
        self._recorded: list[tuple[abi.Op | HostCall, dict[str, Slot], dict[str, Rows]]] = []

    def add(self, action: abi.Op | HostCall, reads: dict[str, Slot | None], **writes: Rows) -> None:
        if isinstance(action, abi.Op) and "out" in writes:
            action.out.outputs_only = writes["out"].outputs_only  # the row count, read or not
        self._recorded.append((action, {n: slot for n, slot in reads.items() if slot}, writes))

    def finish(self, buffers: BufferPool) -> list[Any]:
        """Arrays of ops, and the host calls between them."""
        calls = [call for recorded in self._recorded for call in _lower(*recorded)]
        _assign_memory(calls, buffers)
        for call in calls:
            if isinstance(call.action, abi.Op):
                for name, slot in (call.reads | call.writes).items():
                    setattr(call.action, name, slot.buffer())
        pieces: list[Any] = []
        for native, group in groupby(calls, lambda call: isinstance(call.action, abi.Op)):
            actions: list[Any] = [call.action for call in group]
            pieces += [(abi.Op * len(actions))(*actions)] if native else actions
        return pieces


def _lower(
    action: abi.Op | HostCall, reads: dict[str, Slot], values: dict[str, Rows]
) -> Iterator[_Call]:
    """A call, and then a conversion for each form of its results that it cannot write itself.

    A norm writes one encoded form beside plain floats. Attention and a column-parallel matmul
    write one form of either kind, and everything else writes floats.
    """
    kind = action.kind if isinstance(action, abi.Op) else None
    writes, conversions = {}, []
    for name, value in values.items():
        encoded, plain_name = list(value.encoded.values()), name
        alone = len(encoded) == 1 and not value.plain and not value.exact
        if encoded and kind == OpKind.ADD_NORM and name == "out":
            writes[name], plain_name = encoded.pop(0), "out_f32"
        elif alone and kind in _WRITE_ANY_FORM and not (encoded[0].order or encoded[0].outlier):
            writes[name] = encoded.pop()
        for slot in encoded:  # an ADD_NORM without a norm only changes the format
            conversions += [
                _Call(abi.Op(OpKind.ADD_NORM), {"input": value.floats()}, {"out": slot})
            ]
        if value.plain:
            writes[plain_name] = value.plain
    yield _Call(action, reads, writes)
    yield from conversions


def _assign_memory(calls: list[_Call], buffers: BufferPool) -> None:
    """A slot holds its memory from the call that writes it to the last one that reads it."""
    last_read = {slot: index for index, call in enumerate(calls) for slot in call.reads.values()}
    live: list[Slot] = []
    for index, call in enumerate(calls):
        live = [slot for slot in live if last_read.get(slot, 0) >= index]
        residual, total = call.reads.get("residual"), call.writes.get("total")
        if residual and total and last_read[residual] == index:
            total.memory = residual.memory  # in place, which spares the cache
            live.append(total)
        for slot in call.writes.values():
            if slot.memory is None:
                slot.memory = buffers.take(slot.stride, {id(other.memory) for other in live})
                live.append(slot)
