"""The log-probabilities of a given text."""

import math
from collections import deque

from gpt3dist.generation.executor import RopeSwitch
from gpt3dist.generation.group import SequenceGroup, no_token_error
from gpt3dist.generation.kv_cache import KVCacheManager
from gpt3dist.generation.records import Score, TopLogprobs
from gpt3dist.generation.request import Request
from gpt3dist.generation.step import SamplerOutput, SchedulerOutput
from gpt3dist.ops.selection import NOT_FINITE


class ScoreGroup(SequenceGroup):
    """Every position needs its logits once, so only what it has scored can come from the cache."""

    def __init__(self, request: Request, kv: KVCacheManager, rope: RopeSwitch | None) -> None:
        super().__init__(request, 1, kv, rope)
        self._logprobs: list[float] = []
        self._top_logprobs: list[TopLogprobs] = []
        self._scheduled = 0  # positions whose logits have been asked for
        # For each chunk in flight: its output rows, and where its results will start.
        self._chunks: deque[tuple[range, int]] = deque()

    def prefill(self, step: SchedulerOutput, max_rows: int) -> None:
        table, start = self._prompt_table, self._scheduled
        row = self._add_chunk(step, table, self.prompt, start, step.rows + max_rows)
        if table.length <= start:
            return
        self._scheduled = table.length
        self.in_flight = table.length == len(self.prompt)
        self.prefilling = not self.in_flight
        targets = self.prompt[start + 1 : table.length + 1]
        rows = range(row, row + len(targets))
        self._chunks.append((rows, len(step.scored_rows)))
        step.scored_rows.extend(rows)
        step.scored_tokens += targets
        if count := self.params.top_logprobs:
            step.top_logprobs.update(dict.fromkeys(rows, count))
        step.groups.append(self)

    def update(self, output: SamplerOutput) -> None:
        rows, first = self._chunks.popleft()
        logprobs = output.scored_logprobs[first : first + len(rows)]
        if any(map(math.isnan, logprobs)):
            raise no_token_error(NOT_FINITE)
        self._logprobs += logprobs
        if count := self.params.top_logprobs:
            self._top_logprobs += [output.top_logprobs[row] for row in rows]
        if not (self.prefilling or self._chunks):
            self.finished = True
            top_logprobs = self._top_logprobs if count else None
            self.request.deliver(0, Score(list(self.prompt), self._logprobs, top_logprobs), of=1)

    def free(self) -> None:
        super().free()
        self._scheduled = len(self._logprobs)
        self._chunks.clear()
