"""The first failure among the ranks, and waits that it ends. Nothing here imports torch."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from gpt3dist.errors import CheckpointError, EngineError

T = TypeVar("T")

_THREADS = "gpt3dist"  # the loop's name, and the first word of the others'
CLOSED = "the Generator is closed"
_NEWS_SECONDS = 2  # a broken link is felt sooner than the report of what broke it arrives
_LOADING_ERRORS = {kind.__name__: kind for kind in (CheckpointError, MemoryError, ValueError)}


def start_thread(name: str, target: Callable[..., Any], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=f"{_THREADS} {name}", daemon=True)
    thread.start()
    return thread


def on_engine_thread() -> bool:
    return threading.current_thread().name.partition(" ")[0] == _THREADS


def failure_report(rank: int, error: BaseException) -> dict[str, str]:
    names = [kind.__name__ for kind in type(error).__mro__]
    kind = next((name for name in names if name in _LOADING_ERRORS), names[0])
    return {"kind": kind, "error": f"rank {rank} failed: {str(error)[:4000] or kind}"}


class Watch:
    def __init__(self) -> None:
        self.error: Exception | None = None
        self.loading = True
        self.changed = threading.Condition()
        self._callbacks: list[Callable[[Exception], None]] = []

    def on_error(self, callback: Callable[[Exception], None]) -> None:
        """Called once, from any thread, when a rank fails; at once if one has."""
        with self.changed:
            if self.error:
                callback(self.error)
            else:
                self._callbacks.append(callback)

    def fail(self, error: Exception) -> None:
        with self.changed:
            if self.error is None:
                self.error = error
                while self._callbacks:
                    self._callbacks.pop(0)(error)
                self.changed.notify_all()

    def fail_as_reported(self, report: dict[str, Any]) -> None:
        """While loading, an error keeps the type that it would have had on rank 0."""
        kind = _LOADING_ERRORS.get(report["kind"]) if self.loading else None
        self.fail((kind or EngineError)(report["error"]))

    def wait_for(self, condition: Callable[[], Any]) -> None:
        """Whoever makes `condition` true notifies `changed`."""
        with self.changed:
            self.changed.wait_for(lambda: condition() or self.error)
            if self.error and not condition():
                raise self.error

    def race(self, action: Callable[[], T]) -> T:
        """Run a call that nothing can interrupt, such as a rendezvous, and leave it on failure."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)
            with self.changed:
                self.changed.notify_all()

        start_thread("rendezvous", run)
        self.wait_for(outcome.done)
        return outcome.result()

    def explain(self, symptom: Exception) -> Exception:
        """Another rank's error, if `symptom` is only a wait or a write that it broke."""
        if isinstance(symptom, (RuntimeError, OSError)):
            with self.changed:
                self.changed.wait_for(lambda: self.error, timeout=_NEWS_SECONDS)
        return self.error or symptom
