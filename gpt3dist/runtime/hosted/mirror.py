"""Every rank makes the same calls: rank 0 does the deciding, and the others get its results."""

import contextlib
import hashlib
import pickle
import threading
from abc import ABC, abstractmethod
from concurrent import futures
from functools import partial
from typing import Any

from gpt3dist.errors import EngineError
from gpt3dist.generation.loop import Loop, Stats
from gpt3dist.generation.request import Request
from gpt3dist.runtime.cluster.team import Team
from gpt3dist.runtime.member import Member
from gpt3dist.runtime.watch import start_thread


class Mirror(ABC):
    """Stands in for the Loop. Requests are known by their number, which is the same everywhere."""

    def __init__(self, team: Team) -> None:
        self._hub, self._count, self._lock = team.hub, 0, threading.Lock()
        self._open: dict[int, Request] = {}

    @property
    def error(self) -> BaseException | None:
        return self._hub.watch.error

    def submit(self, requests: list[Request]) -> None:
        if self.error:
            raise EngineError(str(self.error))
        with self._lock:
            numbered = dict(enumerate(requests, self._count))
            self._count += len(requests)
            self._open |= numbered
            for number, request in numbered.items():
                request.future.add_done_callback(partial(self._forget, number))
            try:
                self._submit(numbered)
            except BaseException:
                for request in requests:
                    request.future.cancel()
                raise

    def drain(self) -> None:
        """Wait for the calls under way."""
        for request in self._open.copy().values():
            with contextlib.suppress(futures.CancelledError):
                request.future.exception()

    @abstractmethod
    def stats(self) -> Stats: ...

    def stop(self, error: BaseException) -> None:
        self._hub.part()

    @abstractmethod
    def join(self) -> None: ...

    @abstractmethod
    def _submit(self, requests: dict[int, Request]) -> None: ...

    def _forget(self, number: int, future: futures.Future[Any]) -> None:
        del self._open[number]


class Source(Mirror):
    def __init__(self, team: Team, loop: Loop) -> None:
        super().__init__(team)
        self._loop = loop

    def stats(self) -> Stats:
        return self._loop.stats()

    def join(self) -> None:
        self._loop.join()

    def _submit(self, requests: dict[int, Request]) -> None:
        """Waits for every rank's call, so that no plan reaches a rank that is still training."""
        digest = _digest(requests)
        others = [peer for peer in self._hub.peers if self._hub.hear(peer) != digest]
        if others:
            self._hub.watch.fail(
                EngineError(
                    f"rank {others[0]} was given other prompts or options than rank 0; "
                    "the ranks of one model must make the same calls in the same order"
                )
            )
        self._loop.submit([self._twin(number, request) for number, request in requests.items()])

    def _twin(self, number: int, request: Request) -> Request:
        """The loop's own. The others are told first, so they know before rank 0 can close."""

        def publish(kind: str, value: Any) -> None:
            if not self.error:
                self._hub.tell(pickle.dumps((number, kind, value, self.stats())))
            _apply(request, kind, value)

        def finish(future: futures.Future[Any]) -> None:
            if future.cancelled():
                publish("error", EngineError("rank 0 gave this request up"))
            elif error := future.exception():
                known = type(error) in (ValueError, EngineError)  # others might not unpickle
                publish("error", error if known else EngineError(repr(error)))
            else:
                publish("result", future.result())

        twin = Request(request.prompt, request.params, request.index, request.scoring)
        twin.on_chunk = partial(publish, "chunk") if request.on_chunk else None
        twin.future.add_done_callback(finish)
        request.future.add_done_callback(lambda _: twin.future.cancel())
        return twin


class Reflection(Mirror):
    def __init__(self, team: Team, member: Member) -> None:
        super().__init__(team)
        self._stats = Stats(0, 0, 0, 0, 0, 0, 0, member.capacity.pages)
        self._threads = start_thread("rank", team.serve, member), start_thread("mirror", self._copy)

    def stats(self) -> Stats:
        """Rank 0's, as of its last message."""
        return self._stats

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _submit(self, requests: dict[int, Request]) -> None:
        self._hub.tell(_digest(requests))
        if self.error:  # perhaps too late for `_copy` to see these
            raise EngineError(str(self.error))

    def _copy(self) -> None:
        try:
            while True:
                number, kind, value, self._stats = pickle.loads(self._hub.hear(0))
                if request := self._open.get(number):
                    _apply(request, kind, value)
        except Exception as error:
            cause = self._hub.blame(error)
            for request in self._open.copy().values():
                request.fail(cause)


def _apply(request: Request, kind: str, value: Any) -> None:
    try:
        if kind == "chunk" and request.on_chunk:
            request.on_chunk(value)
        elif kind == "result":
            request.future.set_result(value)
        elif kind == "error":
            request.fail(value)
    except Exception as error:  # from the caller's callback, or it was cancelled meanwhile
        request.fail(error)


def _digest(requests: dict[int, Request]) -> bytes:
    calls = [
        (request.prompt, request.scoring, bool(request.on_chunk), request.params.options)
        for request in requests.values()
    ]
    return hashlib.sha256(repr(calls).encode()).digest()
