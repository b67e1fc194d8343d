"""The one generation loop: schedule, run, record."""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from gpt3dist.errors import EngineError
from gpt3dist.generation.ahead import Forerunner
from gpt3dist.generation.request import Request
from gpt3dist.generation.runner import Runner
from gpt3dist.generation.scheduler import Scheduler
from gpt3dist.generation.speculation import Speculator
from gpt3dist.generation.step import Step
from gpt3dist.ops.selection import Logits


@dataclass(frozen=True)
class Stats:
    """Counts since the start, then the state of the moment."""

    steps: int
    rows: int  # tokens that the model has run; a reused prefix adds none
    guessed_tokens: int
    accepted_guesses: int
    running: int  # prompts
    pages_in_use: int
    pages_touched: int
    pages: int


class Loop:
    """Runs on a thread of its own, which sleeps while there is no work. Any thread may submit."""

    def __init__(
        self, runner: Runner, speculate: bool, prepare: Callable[[], None] = lambda: None
    ) -> None:
        """Returns once the loop's thread has run `prepare`."""
        self.error: BaseException | None = None  # why it has stopped
        self._runner, self._steps, self._rows = runner, 0, 0
        self._scheduler = Scheduler(runner.capacity)
        speculate = speculate and runner.exact and runner.capacity.depth == 1
        self._speculator = Speculator(runner, self._scheduler.pool) if speculate else None
        self._forerunner = Forerunner(runner, self._scheduler) if runner.queues else None
        self._inbox: list[list[Request]] = []
        self._flying: deque[Step] = deque()
        self._changed, self._prepared = threading.Condition(), threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(prepare,), name="gpt3dist", daemon=True
        )
        self._thread.start()
        self._prepared.wait()

    def submit(self, requests: list[Request]) -> None:
        with self._changed:
            if self.error:
                raise EngineError(str(self.error)) from self.error.__cause__
            self._inbox.append(requests)
            self._changed.notify()

    def stop(self, error: BaseException) -> None:
        """Fail all work, present and future, with `error` unless there was an earlier one."""
        with self._changed:
            self.error = self.error or error
            self._changed.notify()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def stats(self) -> Stats:
        pool, guesser = self._scheduler.pool, self._speculator
        guesses = (guesser.guessed, guesser.accepted) if guesser else (0, 0)
        state = len(self._scheduler.running), pool.in_use, pool.touched, pool.size
        return Stats(self._steps, self._rows, *guesses, *state)

    def _run(self, prepare: Callable[[], None]) -> None:
        try:
            prepare()
            self._prepared.set()
            while self._take_work():
                self._turn()
        except EngineError as error:
            self.stop(error)
        except BaseException as error:
            failure = EngineError(f"the engine failed: {error!r}")
            failure.__cause__ = error
            self.stop(failure)
        self._prepared.set()  # even if it failed
        assert self.error is not None
        for request in itertools.chain(self._scheduler, *self._inbox):
            request.fail(self.error)

    def _take_work(self) -> bool:
        with self._changed:
            while not (self._scheduler or self._flying or self._inbox or self.error):
                self._changed.wait()
            for requests in self._inbox:
                self._scheduler.add(requests)
            self._inbox.clear()
        return self.error is None

    def _launch(self) -> tuple[Step, Logits] | None:
        """Fill the pipeline, and return its oldest step."""
        scheduler, runner = self._scheduler, self._runner
        if self._speculator:
            self._speculator.propose(scheduler.running)
        while len(self._flying) < runner.capacity.depth and (step := scheduler.plan()):
            runner.launch(step.plan())
            self._flying.append(step)
        return (self._flying.popleft(), runner.finish()) if self._flying else None

    def _turn(self) -> None:
        self._scheduler.update()
        forerunner = self._forerunner
        launched = (forerunner and forerunner.take()) or self._launch()
        if not launched:
            return
        step, logits = launched
        if forerunner:
            forerunner.select(step, logits)
        else:
            step.select(logits)
        if self.error:  # an aborted NCCL sum ends without raising, and leaves garbage
            return
        self._steps, self._rows = self._steps + 1, self._rows + step.rows
        while step.recorders:
            group, record = step.recorders.popleft()
            try:
                if not group.finished:
                    record()
            except Exception as error:  # it concerns this request alone
                group.finished = True
                group.request.fail(error)
        if self._speculator:
            self._speculator.observe()
