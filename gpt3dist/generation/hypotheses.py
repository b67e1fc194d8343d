"""The finished beams of one search, and the test for when no better one can come."""

import heapq
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class BeamHypotheses(Generic[T]):
    """Keeps the best `num_beams` by summed log-probability / length ** length_penalty.

    Lengths count generated tokens, the end token included, as in transformers 5.
    """

    def __init__(
        self,
        num_beams: int,
        length_penalty: float = 1.0,
        early_stopping: bool | str = False,
        max_length: int = 0,
    ) -> None:
        self.num_beams, self.length_penalty = num_beams, length_penalty
        self.early_stopping, self.max_length = early_stopping, max_length
        self._heap: list[tuple[float, int, T]] = []  # worst first; among equals, the latest
        self._by_key: dict[Hashable, tuple[float, int, T]] = {}
        self._added = 0

    def __len__(self) -> int:
        return len(self._heap)

    def score(self, sum_logprobs: float, length: int) -> float:
        return sum_logprobs / length**self.length_penalty

    def add(self, hypothesis: T, sum_logprobs: float, length: int, key: Hashable = None) -> None:
        """Of hypotheses that have the same `key`, only the best is kept."""
        self._added += 1
        entry = self.score(sum_logprobs, length), -self._added, hypothesis
        if key is not None:
            twin = self._by_key.get(key)
            if twin and twin > entry:
                return
            self._by_key[key] = entry
            if twin and twin >= self._heap[0]:  # else it has already been pushed out
                self._heap.remove(twin)
                heapq.heapify(self._heap)
        (heapq.heappush if len(self) < self.num_beams else heapq.heappushpop)(self._heap, entry)

    def is_done(self, best_sum_logprobs: float, length: int) -> bool:
        """Given the best beam that is still running."""
        if len(self) < self.num_beams:
            return False
        if self.early_stopping is True:
            return True
        if self.early_stopping == "never" and self.length_penalty > 0:
            length = self.max_length
        return self._heap[0][0] >= self.score(best_sum_logprobs, length)

    def best(self, count: int) -> list[tuple[float, T]]:
        """Scores and hypotheses, best first."""
        return [(score, item) for score, _, item in heapq.nlargest(count, self._heap)]
