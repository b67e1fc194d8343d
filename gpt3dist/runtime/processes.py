"""Starting and stopping the other ranks of this host. Nothing here imports torch.

A supervisor starts as a clean interpreter, imports torch while the caller does, and forks the
ranks. Everything between them is an inherited descriptor with no name or port, and the
supervisor kills every rank as soon as the caller's end of `control` closes, however it closes.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from gpt3dist.errors import CheckpointError, EngineError

REPORT_BYTES = 1 << 16
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from gpt3dist.runtime.supervisor import main; main(**json.loads(sys.argv[2]))"
)
_LOADING_ERRORS = {kind.__name__: kind for kind in (CheckpointError, MemoryError, ValueError)}


class Followers:
    """Ranks 1 and up, as rank 0 sees them."""

    def __init__(self, count: int) -> None:
        self.pids: list[int] = []
        self.memory_fd, self.store_fd = os.memfd_create("gpt3dist"), os.memfd_create("gpt3dist")
        self._error: Exception | None = None
        self._on_error: Callable[[Exception], None] = lambda error: None
        self._loading, self._changed = count, threading.Condition()
        self._control, control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        pipes = [Pipe(duplex=False) for _ in range(count)]
        self._outboxes: list[Connection] = [writer for _, writer in pipes]
        inboxes = [reader.fileno() for reader, _ in pipes]
        shared = {"control": control.fileno(), "memory": self.memory_fd, "store": self.store_fd}
        arguments = json.dumps([*map(str, sys.path)]), json.dumps({**shared, "inboxes": inboxes})
        # In a session of its own, so that Ctrl-C reaches the caller alone.
        self._supervisor = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[*shared.values(), *inboxes],
            start_new_session=True,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # numpy's idle threads would spin
        )
        for end in (control, *(reader for reader, _ in pipes)):
            end.close()
        self._watcher = threading.Thread(target=self._watch, name="gpt3dist-ranks", daemon=True)
        self._watcher.start()

    def start(self, orders: dict[str, Any]) -> None:
        """Fork the ranks, which then load their shards."""
        with contextlib.suppress(OSError):  # the watcher reports a dead supervisor
            self._control.send(json.dumps(orders).encode())

    def on_error(self, callback: Callable[[Exception], None]) -> None:
        """Called once, from any thread, when a rank fails; at once if one has."""
        with self._changed:
            self._on_error = callback
            if self._error:
                callback(self._error)

    def wait_until_ready(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error or not self._loading)
        if self._error:
            raise self._error

    def broadcast(self, message: Any) -> None:
        for outbox in self._outboxes:
            outbox.send_bytes(message)

    def explain(self, symptom: Exception) -> Exception:
        """The rank's own error, if `symptom` is only a wait or a write that it broke."""
        if isinstance(symptom, (RuntimeError, OSError)):
            with self._changed:
                self._changed.wait_for(lambda: self._error, timeout=1)
        return self._error or symptom

    def stop(self) -> None:
        """End the ranks, which also ends any wait for them."""
        self._fail(EngineError("the Generator is closed"))
        if not self.pids:  # it may still be importing, and not listening
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._supervisor.pid, signal.SIGKILL)
        self._control.shutdown(socket.SHUT_RDWR)
        self._supervisor.wait()

    def close(self) -> None:
        """After `stop`, once no thread can be sending."""
        if threading.current_thread() is not self._watcher:
            self._watcher.join()
        for end in (self._control, *self._outboxes):
            end.close()
        os.close(self.memory_fd)
        os.close(self.store_fd)

    def _watch(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._control.recv(REPORT_BYTES):
                report = json.loads(data)
                if "error" in report:
                    kind = _LOADING_ERRORS.get(report["kind"]) if self._loading else None
                    self._fail((kind or EngineError)(f"rank {report['rank']} {report['error']}"))
                with self._changed:
                    self.pids = report.get("pids", self.pids)
                    self._loading -= "ready" in report
                    self._changed.notify_all()
        self._fail(EngineError("the process that supervises the ranks has died"))

    def _fail(self, error: Exception) -> None:
        with self._changed:
            if self._error is None:
                self._error = error
                self._on_error(error)
                self._changed.notify_all()
