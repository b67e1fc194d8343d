"""Further replicas on this host, each a process that lives as long as its socket is open."""

import contextlib
import os
import queue
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any

from gpt3dist.errors import EngineError
from gpt3dist.generator import Generator
from gpt3dist.jobs.replica import Deliver, LocalReplica
from gpt3dist.jobs.source import Row
from gpt3dist.jobs.task import Task
from gpt3dist.runtime.crew import require_version
from gpt3dist.runtime.host import usable_cores
from gpt3dist.runtime.settings import CPU_KV_SHARE, parse_kv_memory
from gpt3dist.runtime.spawning import fill_standard_descriptors, spawn
from gpt3dist.runtime.timeouts import EXIT_SECONDS, StopMonitor, timeout_seconds


def share_of(engine: dict[str, Any], index: int, dp: int) -> dict[str, Any]:
    """Generator's arguments for one of `dp` replicas: its cores, and its cards or memory."""
    if dp == 1:
        return engine
    ranks, device = engine.get("tp", 1) * engine.get("pp", 1), str(engine.get("device", "auto"))
    share: dict[str, Any] = {
        "threads": engine.get("threads") or max(1, usable_cores() // (dp * ranks))
    }
    if device != "cpu" and engine.get("backend") != "native":
        from gpt3dist.runtime.placement import cards

        if usable := cards("cuda" if device == "auto" else device):
            share["device"] = f"cuda:{usable[index * ranks % len(usable)]}"
    memory = parse_kv_memory(engine.get("kv_memory")) or CPU_KV_SHARE
    if isinstance(memory, float) and ("device" not in share or dp * ranks > len(usable)):
        share["kv_memory"] = memory / dp
    return engine | share


class ProcessReplica:
    def __init__(
        self, engine: dict[str, Any], index: int, dp: int, task: Task, deliver: Deliver
    ) -> None:
        self._index, self._deliver, timeout = index, deliver, timeout_seconds()
        fill_standard_descriptors()
        self._link, far = Pipe()
        with far:
            self._process = spawn(__name__, [far.fileno()], descriptor=far.fileno())
        self._listener = threading.Thread(target=self._listen, name="gpt3dist-replica", daemon=True)
        self._listener.start()
        named = {self._process.pid: f"replica {index}"}
        self._monitor = StopMonitor(timeout, lambda: named, self._give_up)
        self._post((engine, index, dp, task))

    def require_version(self, version: str) -> None:
        """Of the first replica's files. Call it once, before `send`."""
        self._post(version)

    def send(self, rows: list[Row]) -> None:
        self._post(rows)

    def close(self) -> None:
        self._monitor.close()
        self._process.kill()  # its ranks go with it
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
            self._listener.join()
            self._link.close()

    def _give_up(self, error: EngineError) -> None:
        self._deliver(error)
        self._process.kill()  # a send may be blocked on its full socket

    def _post(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # the listener reports a dead replica
            self._link.send(message)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._deliver(self._link.recv())
        status = self._process.wait()
        end = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        self._deliver(EngineError(f"replica {self._index} {end}"))


def main(descriptor: int) -> None:
    link = Connection(descriptor)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(link.recv())
        finally:  # the job is gone, perhaps while the model here is still loading
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    engine, index, dp, task = inbox.get()

    def deliver(message: Any) -> None:
        if isinstance(message, Exception):
            message = EngineError(f"replica {index}: {message}")
        with contextlib.suppress(OSError):
            link.send(message)

    sys.stderr = open(os.devnull, "w")  # noqa: SIM115  (the first replica's bar and warnings do)
    try:
        generator = Generator(**share_of(engine, index, dp))
        require_version(generator.checkpoint, inbox.get())
        replica = LocalReplica(generator, task, deliver)
        while True:
            replica.send(inbox.get())
    except Exception as error:
        deliver(error)
