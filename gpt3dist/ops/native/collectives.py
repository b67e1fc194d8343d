"""Recording all-reduces and all-gathers: in shared memory, or as pauses for torch.distributed."""

from collections.abc import Sequence

from gpt3dist.ops.interface import Group, PlanLimits
from gpt3dist.ops.native.abi import Format, Op, OpKind
from gpt3dist.ops.native.memory import Bytes, allocate
from gpt3dist.ops.native.shared import SharedGroup
from gpt3dist.ops.native.tape import Rows, Slot, Tape
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.weight import to_numpy


class Collectives:
    """The memory through which all the programs of a rank reach the other ranks."""

    def __init__(self, limits: PlanLimits) -> None:
        self.logits: Slot | None = None
        self._limits = limits
        self._sums: dict[int, list[Bytes]] = {}  # by the bytes of one rank's partial sums
        self._turn = 0
        self._shared: SharedGroup | None = None

    def all_reduce(self, tape: Tape, partial: Rows, group: Group) -> Rows:
        slot, op = partial.floats(), Op(OpKind.REDUCE)
        slot.format = Format.F64 if partial.exact else Format.F32
        if isinstance(group, SharedGroup):
            size = Slot(slot.width, False, Format.F64).stride * self._limits.rows
            if size not in self._sums:
                self._shared = group
                self._sums[size] = [group.allocate(size * n) for n in (group.size, group.size, 1)]
            sums = self._sums[size]
            # Two sets in turn, so that a rank can write the next sum while others read this one.
            self._turn ^= 1
            slot.memory = sums[self._turn][group.rank * size :]
            op.peers = group.peers
            op.peers.sums, op.peers.slot_stride = sums[2].ctypes.data, size
        else:
            tape.add(lambda plan: group.all_reduce(slot.array(plan)), {"input": slot})
        out = Rows(partial.width, partial.outputs_only)
        tape.add(op, {"input": slot}, out=out)
        return out

    def all_gather(self, tape: Tape, part: Rows, group: Group, sizes: Sequence[int]) -> None:
        """Has each rank write its columns of the logits in place."""
        if self.logits is None:
            self.logits = Slot(sum(sizes), True)
            size = self.logits.stride * (self._limits.outputs + 1)
            make = group.allocate if isinstance(group, SharedGroup) else allocate
            self.logits.memory = make(size)
        whole, own = self.logits, part.floats()
        assert whole.memory is not None
        own.memory, own.row_bytes = whole.memory[4 * sum(sizes[: group.rank]) :], whole.stride

        def exchange(plan: Plan) -> None:
            whole.array(plan)[:] = to_numpy(group.all_gather(own.array(plan), sizes, 1))

        if group.size > 1 and not isinstance(group, SharedGroup):
            tape.add(exchange, {})

    def end_step(self, tape: Tape) -> None:
        """After this barrier the logits are complete and the partial sums' memory is free."""
        if self._shared:
            tape.add(Op(OpKind.SYNC, peers=self._shared.peers), {})
