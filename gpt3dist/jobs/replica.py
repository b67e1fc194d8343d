"""A replica takes rows and gives back output lines, in any order."""

import queue
import threading
from collections.abc import Callable
from typing import Protocol

from gpt3dist.generator import Generator
from gpt3dist.jobs.source import Row
from gpt3dist.jobs.task import Answer, Started, Task

_ROWS_A_CALL = 128

# Called from any thread, with answers or with the error that ended the replica.
Deliver = Callable[[list[Answer] | Exception], None]


class Replica(Protocol):
    def send(self, rows: list[Row]) -> None:
        """Returns without waiting for the answers."""

    def close(self) -> None:
        """Abandon the rows that are left."""


class LocalReplica:
    """Over a Generator of this process. Its thread keeps the Python work off the engine's."""

    def __init__(self, generator: Generator, task: Task, deliver: Deliver) -> None:
        self._generator, self._task, self._deliver = generator, task, deliver
        self._events: queue.SimpleQueue[list[Row] | int] = queue.SimpleQueue()  # new, or finished
        self._running: dict[int, Started] = {}
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="gpt3dist-job", daemon=True)
        self._thread.start()

    def send(self, rows: list[Row]) -> None:
        for first in range(0, len(rows), _ROWS_A_CALL):
            self._events.put(rows[first : first + _ROWS_A_CALL])

    def close(self) -> None:
        self._closed = True
        self._events.put(-1)
        self._thread.join()

    def _run(self) -> None:
        answers: list[Answer] = []
        try:
            while (event := self._events.get()) != -1 and not self._closed:
                if isinstance(event, list):
                    for started in self._task.start(self._generator, event):
                        self._watch(started)
                else:
                    answers.append(self._task.finish(self._generator, self._running.pop(event)))
                if answers and self._events.empty():
                    self._deliver(answers)
                    answers = []
        except Exception as error:
            self._deliver(answers)
            self._deliver(error)
        for started in self._running.values():
            started.future.cancel()

    def _watch(self, started: Started) -> None:
        number, events = started.row.number, self._events
        self._running[number] = started
        started.future.add_done_callback(lambda _: events.put(number))
