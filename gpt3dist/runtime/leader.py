"""Rank 0's Executor, in the caller's process: it sends plans to the others and runs its shard."""

from collections import deque

import numpy as np

from gpt3dist.generation.executor import Executor, RopeSwitch, StepMemoryError
from gpt3dist.generation.step import SamplerOutput, SchedulerOutput
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.selection import Logits
from gpt3dist.runtime.crew import Crew
from gpt3dist.runtime.host import free_memory
from gpt3dist.runtime.member import Member
from gpt3dist.runtime.rank import MEMORY_ERRORS, Command
from gpt3dist.runtime.sizing import weight_bytes


class Leader(Executor):
    """Earlier pipeline stages get a plan at `send`, and rank 0's own stage at `forward`.

    Its own stage cannot take a second plan until rank 0 has joined in the first, so sending one
    early could block for ever.
    """

    def __init__(self, member: Member, crew: Crew) -> None:
        settings, config = member.settings, member.shard.config
        self._member, self._crew, self._queue = member, crew, deque[np.ndarray]()
        self._own_stage = range(1, settings.tp)
        self._earlier_stages = range(settings.ranks - 1, settings.tp - 1, -1)  # the first first
        self.capacity, self.batch_invariant = member.capacity, settings.backend == "native"
        self.asynchronous = settings.backend == "triton" and settings.pp == 1
        self.compute_bound = settings.device == "cpu"
        self._draft_bytes = member.rank.program.draft_bytes()
        self.draft_share = self._draft_bytes / weight_bytes(settings, member.shard)
        if config.rope and (length := config.rope.switch_length):
            recomputes = config.rope.kind == "longrope"
            self.rope_switch = RopeSwitch(length, recomputes, config.max_positions)

    def execute(
        self, step: SchedulerOutput, next_step: SchedulerOutput | None = None
    ) -> SamplerOutput:
        try:
            return super().execute(step, next_step)
        except Exception as symptom:
            # With several ranks, the others may be waiting in an all-reduce, and must be stopped.
            if not isinstance(symptom, MEMORY_ERRORS) or self._member.settings.ranks > 1:
                raise self._crew.blame(symptom) from None
            self._queue.clear()
            raise StepMemoryError(
                f"this request's step ran out of memory even when alone; lower kv_memory to leave "
                f"more for activations, or ask for fewer beams or samples ({symptom})"
            ) from None

    def send(self, plan: Plan) -> None:
        self._queue.append(plan.data)
        if self._earlier_stages:
            try:
                self._crew.send(plan.data, self._earlier_stages)
            except Exception as symptom:
                raise self._crew.blame(symptom) from None

    def forward(self) -> Logits:
        logits = self._run_own_stage(self._queue.popleft())
        assert logits is not None
        return logits

    def build_draft(self) -> bool:
        size = self._draft_bytes * len(self._crew.seat.neighbours)
        # The KV memory takes none until it is used, and must still fit then.
        if size + max(size, self.capacity.pages * self.capacity.page_bytes) > free_memory():
            return False
        try:
            self._run_own_stage(Command.BUILD_DRAFT.message)  # speculation has only one stage
        except Exception as symptom:
            raise self._crew.blame(symptom) from None
        return True

    def _run_own_stage(self, message: np.ndarray) -> Logits | None:
        self._crew.send(message, self._own_stage)
        return self._member.rank.obey(message)
