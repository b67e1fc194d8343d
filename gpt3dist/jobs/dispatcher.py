"""Dispatching rows to the least loaded replicas, and putting their answers back in order."""

import queue
from collections.abc import Iterator

from gpt3dist.jobs.replicas import Deliver, Replica
from gpt3dist.jobs.source import Row
from gpt3dist.jobs.task import Answer

# These bound the memory, whatever the length of the job.
_BATCHES_AHEAD = 2  # unanswered rows for each replica, in the engine's batches
_MOST_HELD = 16384  # rows, answered or not, behind the oldest unanswered one
_MOST_BYTES = 64 << 20  # of their text


class Dispatcher:
    def __init__(self) -> None:
        self.replicas: dict[int, Replica] = {}
        self._inbox: queue.SimpleQueue[tuple[int, list[Answer] | Exception]] = queue.SimpleQueue()

    def inbox(self, index: int) -> Deliver:
        """Where replica `index` delivers."""
        return lambda message: self._inbox.put((index, message))

    def answers(self, rows: Iterator[Row], batch: int, patience: float) -> Iterator[list[Answer]]:
        """Runs of answers in row order; an empty one after `patience` seconds without news."""
        loads = dict.fromkeys(self.replicas, 0)
        sizes: dict[int, int] = {}  # of the rows held
        answered: dict[int, Answer] = {}
        row = next(rows, None)
        oldest, held = row.number if row else 0, 0
        while row or sizes:
            shares: dict[int, list[Row]] = {}
            hungry = min(loads.values()) <= (_BATCHES_AHEAD - 0.5) * batch  # so shares are large
            while hungry and row and len(sizes) < _MOST_HELD and held < _MOST_BYTES:
                index = min(loads, key=loads.__getitem__)
                if loads[index] >= _BATCHES_AHEAD * batch:
                    break
                shares.setdefault(index, []).append(row)
                loads[index] += 1
                sizes[row.number] = len(row.text)
                held += sizes[row.number]
                row = next(rows, None)
            for index, share in shares.items():
                self.replicas[index].send(share)
            try:
                index, message = self._inbox.get(timeout=patience)
            except queue.Empty:
                yield []
                continue
            if isinstance(message, Exception):
                raise message
            loads[index] -= len(message)
            for answer in message:
                answered[answer.number] = answer
                held += len(answer.line)
            run = []
            while oldest in answered:
                run.append(answered.pop(oldest))
                held -= sizes.pop(oldest) + len(run[-1].line)
                oldest += 1
            yield run
