"""A forward pass recorded as kernel calls, with buffers assigned once it is complete."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpt3dist.ops.interface import Limits
from gpt3dist.ops.native import abi
from gpt3dist.ops.native.abi import PAD, RUN_INFO_BYTES, Format, round_up
from gpt3dist.ops.native.memory import Bytes, allocate
from gpt3dist.ops.plan import Plan

HostCall = Callable[[Plan], None]
_ELEMENT_BYTES = {Format.F32: 4, Format.BF16: 2, Format.I8: 1, Format.F64: 8}


@dataclass(eq=False)
class Slot:
    """A buffer, in use from the call that writes it to call `last_use`."""

    width: int
    outputs_only: bool
    format: Format = Format.F32
    run: int = 0  # 0 for one run
    rotated: bool = False
    memory: Bytes | None = None
    row_bytes: int = 0  # when it is a part of wider rows
    last_use: int = 0

    @property
    def stride(self) -> int:
        runs = -(-self.width // self._run)
        size = runs * round_up(self._run, PAD) * _ELEMENT_BYTES[self.format]
        size += runs * RUN_INFO_BYTES if self.format == Format.I8 else 0
        # An odd number of cache lines spreads a tile's rows over the cache's sets.
        return self.row_bytes or round_up(size, 128) + 64

    @property
    def _run(self) -> int:
        return self.run or round_up(max(self.width, 1), PAD)

    def buffer(self) -> abi.Buffer:
        data = None if self.memory is None else self.memory.ctypes.data
        layout = self.format, self.width, self._run, self.outputs_only, self.rotated
        return abi.Buffer(data, self.stride, *layout)

    def tensor(self, plan: Plan) -> Tensor:
        """This step's float rows, without a copy."""
        assert self.memory is not None
        rows = len(plan.outputs) if self.outputs_only else plan.rows
        kind = np.float64 if self.format == Format.F64 else np.float32
        strides = self.stride, _ELEMENT_BYTES[self.format]
        return torch.from_numpy(np.ndarray((rows, self.width), kind, self.memory, 0, strides))


class Rows:
    """Stands for activations while recording, so a stray tensor operation raises.

    Its readers choose the forms in which it is written: plain floats, a product's input, or both.
    """

    __slots__ = ("encoded", "exact", "outputs_only", "plain", "width")

    def __init__(self, width: int, outputs_only: bool, exact: bool = False) -> None:
        self.width, self.outputs_only = width, outputs_only
        self.exact = exact  # a partial sum that can be written as fp64 integers
        self.plain: Slot | None = None
        self.encoded: Slot | None = None

    def floats(self) -> Slot:
        self.plain = self.plain or Slot(self.width, self.outputs_only)
        return self.plain

    def encode(self, kind: Format, matrix: abi.Matrix) -> Slot:
        self.encoded = Slot(self.width, self.outputs_only, kind, matrix.run, bool(matrix.rotated))
        return self.encoded


@dataclass
class _Call:
    action: abi.Op | HostCall
    reads: dict[str, Slot]
    writes: dict[str, Rows]

    def written(self) -> dict[str, Slot]:
        slots: dict[str, Slot] = {}
        for name, rows in self.writes.items():
            forms = [slot for slot in (rows.encoded, rows.plain) if slot]
            slots.update(zip((name, f"{name}_f32"), forms, strict=False))
        return slots


class Scratch:
    """Activation buffers, which all the programs of a rank share."""

    def __init__(self, limits: Limits) -> None:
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
        self._calls: list[_Call] = []

    def add(self, action: abi.Op | HostCall, reads: dict[str, Slot | None], **writes: Rows) -> None:
        """Keys name the op's buffers. A host call is Python, run between two native calls."""
        slots = {name: slot for name, slot in reads.items() if slot}
        for slot in slots.values():
            slot.last_use = len(self._calls)
        self._calls.append(_Call(action, slots, writes))

    def finish(self, scratch: Scratch) -> list[Any]:
        """Arrays of ops, and the host calls between them."""
        live: list[Slot] = []
        for index, call in enumerate(self._calls):
            live = [slot for slot in live if slot.last_use >= index]
            written = call.written()
            residual, total = call.reads.get("residual"), written.get("total")
            if (
                residual and total and residual.last_use == index
            ):  # in place, which spares the cache
                total.memory = residual.memory
                live.append(total)
            for slot in written.values():
                if slot.memory is None:
                    slot.memory = scratch.take(slot.stride, {id(other.memory) for other in live})
                    live.append(slot)
            if isinstance(call.action, abi.Op):
                for name, slot in (call.reads | written).items():
                    setattr(call.action, name, slot.buffer())
                if "out" in call.writes:  # it gives the row count, even if nobody reads it
                    call.action.out.outputs_only = call.writes["out"].outputs_only
        pieces: list[Any] = []
        for native, calls in groupby(self._calls, lambda call: isinstance(call.action, abi.Op)):
            actions: list[Any] = [call.action for call in calls]
            pieces += [(abi.Op * len(actions))(*actions)] if native else actions
        return pieces
