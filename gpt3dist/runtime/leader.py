"""Rank 0, in the caller's process: it hands each plan to the others and runs its own shard."""

from collections import deque

import numpy as np

from gpt3dist.ops.plan import Plan
from gpt3dist.ops.selection import Logits
from gpt3dist.runtime.crew import Crew
from gpt3dist.runtime.host import free_memory
from gpt3dist.runtime.member import Member
from gpt3dist.runtime.rank import Command
from gpt3dist.runtime.sizing import weight_bytes


class Leader:
    """Earlier stages get a plan at `launch`, and rank 0's own stage at `finish`.

    Its own stage cannot take a second plan until rank 0 has joined in the first, so sending one
    early could block for ever.
    """

    def __init__(self, member: Member, crew: Crew) -> None:
        settings = member.settings
        self._member, self._crew, self._queue = member, crew, deque[np.ndarray]()
        self._beside = range(1, settings.tp)
        self._before = range(settings.ranks - 1, settings.tp - 1, -1)  # the first stage first
        self.capacity, self.exact = member.capacity, settings.backend == "native"
        self.queues = settings.backend == "triton" and settings.pp == 1
        self._draft_bytes = member.rank.program.draft_bytes()
        self.draft_share = self._draft_bytes / weight_bytes(settings, member.shard)

    def launch(self, plan: Plan) -> None:
        self._launch(plan.data)

    def finish(self) -> Logits:
        logits = self._finish()
        assert logits is not None
        return logits

    def build_draft(self) -> bool:
        size = self._draft_bytes * len(self._crew.seat.neighbours)
        # The KV memory takes none until it is used, and must still fit then.
        if size + max(size, self.capacity.pages * self.capacity.page_bytes) > free_memory():
            return False
        self._launch(Command.BUILD_DRAFT.message)
        self._finish()
        return True

    def _launch(self, message: np.ndarray) -> None:
        self._queue.append(message)
        if self._before:
            try:
                self._crew.send(message, self._before)
            except Exception as symptom:
                raise self._crew.blame(symptom) from None

    def _finish(self) -> Logits | None:
        message = self._queue.popleft()
        try:
            self._crew.send(message, self._beside)
            return self._member.rank.obey(message)
        except Exception as symptom:
            raise self._crew.blame(symptom) from None
