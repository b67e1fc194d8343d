"""Keeping a GPU busy while the host records a step.

The next forward pass needs only the tokens being chosen and the pages of the beams that go on, and
those are on the device already. So it is queued before they are read. Its own choices are asked for
afterwards, when they can follow constraints and penalties as usual. The rows of sequences that have
ended meanwhile are ignored.
"""

from functools import partial

from gpt3dist.generation.group import GrowingGroup
from gpt3dist.generation.runner import Runner
from gpt3dist.generation.scheduler import Scheduler
from gpt3dist.generation.step import Step
from gpt3dist.ops.selection import Logits


class Forerunner:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._queued: tuple[Step, Logits, list[GrowingGroup]] | None = None

    def select(self, step: Step, logits: Logits) -> None:
        """`step.select`, which queues the next step meanwhile if it can."""
        scheduler, following = self._scheduler, None
        awaited = scheduler.awaited()
        rereads = any(group.rereads_logits for group, _ in step.recorders)
        if not rereads and scheduler.has_room_ahead():
            following = scheduler.plan(after=step)
        step.select(logits, partial(self._queue, following, awaited) if following else None)

    def take(self) -> tuple[Step, Logits] | None:
        """The queued step, with its choices asked for."""
        if self._queued is None:
            return None
        (step, logits, groups), self._queued = self._queued, None
        for group in groups:
            if not group.finished:
                group.ask_ahead(step, self._scheduler.pool)
        return step, logits

    def _queue(self, step: Step, groups: list[GrowingGroup]) -> None:
        self._runner.launch(step.plan())
        self._queued = step, self._runner.finish(), groups
