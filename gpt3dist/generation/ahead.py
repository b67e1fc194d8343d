"""Keeping a GPU busy while the host records a step.

The next forward pass needs only the tokens being drawn, and those are on the device already. So it
is queued before they are read. Its own draws are asked for afterwards, when they can follow
constraints and penalties as usual. The rows of samples that have ended meanwhile are ignored.
"""

from functools import partial

from gpt3dist.generation.group import Group
from gpt3dist.generation.pages import PagePool
from gpt3dist.generation.runner import Runner
from gpt3dist.generation.sampling import SampleGroup
from gpt3dist.generation.step import Step
from gpt3dist.ops.selection import Logits


class Forerunner:
    def __init__(self, runner: Runner, pool: PagePool) -> None:
        self._runner, self._pool = runner, pool
        self._queued: tuple[Step, Logits, list[SampleGroup]] | None = None

    def select(self, step: Step, logits: Logits, running: list[Group]) -> None:
        """`step.select`, which queues the next step meanwhile if only plain samples are running."""
        plain = [g for g in running if isinstance(g, SampleGroup) and g.can_guess]
        step.select(logits, partial(self._queue, plain) if len(plain) == len(running) else None)

    def take(self) -> tuple[Step, Logits] | None:
        """The queued step with its draws, unless every sample in it has ended."""
        if self._queued is None:
            return None
        (step, logits, groups), self._queued = self._queued, None
        for group in groups:
            if not group.finished:
                group.draw_from_rows_ahead(step)
        return (step, logits) if step.recorders else None

    def _queue(self, groups: list[SampleGroup]) -> None:
        step = Step()
        for group in groups:
            group.add_rows_ahead(step, self._pool)
        if step.rows:
            self._runner.launch(step.plan())
            self._queued = step, self._runner.finish(), groups
