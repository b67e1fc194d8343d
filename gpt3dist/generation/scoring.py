"""The log-probabilities of a given text."""

from array import array
from functools import partial

import numpy as np

from gpt3dist.generation.group import Group
from gpt3dist.generation.records import Alternatives, Score
from gpt3dist.generation.request import Request
from gpt3dist.generation.step import Step, no_token_error
from gpt3dist.ops.selection import NOT_FINITE


class ScoreGroup(Group):
    reuses_prefixes = False  # every position's logits are needed
    rereads_logits = True

    def __init__(self, request: Request) -> None:
        super().__init__(request, 1)
        self._logprobs: list[float] = []
        self._alternatives: list[Alternatives] = []

    def _add_prompt_rows(self, step: Step, start: int, end: int, last_page: array) -> None:
        row = step.add_rows(self.prompt[start:end], start, end - start, self.shared, last_page)
        scored = min(end, len(self.prompt) - 1) - start
        step.want_alternatives(range(row, row + scored), self.recipe.top_logprobs)
        step.recorders.append((self, partial(self._record, step, row, start, end)))

    def _record(self, step: Step, row: int, start: int, end: int) -> None:
        targets = np.array(self.prompt[start + 1 : end + 1], np.int32)
        rows = np.arange(row, row + len(targets), dtype=np.int32)
        logprobs = step.logits.logprobs(rows, targets) if len(rows) else np.zeros(0)
        if np.isnan(logprobs).any():
            raise no_token_error(NOT_FINITE)
        self._logprobs += logprobs.tolist()
        if count := self.recipe.top_logprobs:
            self._alternatives += [step.alternatives[row] for row in rows.tolist()]
        if end == len(self.prompt):
            self.finished = True
            alternatives = self._alternatives if count else None
            self.request.deliver(0, Score(list(self.prompt), self._logprobs, alternatives), of=1)
