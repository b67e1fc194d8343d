"""Starting and stopping the other ranks of this host. Nothing here imports torch.

A supervisor starts as a clean interpreter, imports torch while the caller does, and forks the
ranks. Plans and sums go through inherited descriptors with no name or port, and the supervisor
kills every rank as soon as the caller's end of `control` closes, however it closes.
"""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpt3dist.errors import EngineError
from gpt3dist.generation.runner import Capacity
from gpt3dist.runtime.crew import Crew, Seat
from gpt3dist.runtime.host import memory_file
from gpt3dist.runtime.settings import Settings
from gpt3dist.runtime.spawning import fill_standard_descriptors, spawn
from gpt3dist.runtime.timeouts import EXIT_SECONDS, StopMonitor, timeout_seconds
from gpt3dist.runtime.watch import failure_report, start_thread

if TYPE_CHECKING:
    from gpt3dist.checkpoint import Checkpoint
    from gpt3dist.model.config import GPT3Config
    from gpt3dist.runtime.links import Site

REPORT_BYTES = 1 << 16


class Followers(Crew):
    """Ranks 1 and up, as rank 0 sees them."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(Seat(tuple(range(settings.ranks)), 0))
        self._unready, timeout = settings.ranks - 1, timeout_seconds()
        self._files_version = ""
        fill_standard_descriptors()
        self._memory = [memory_file() for _ in range(settings.pp)]  # one a stage
        # Made only if gloo or NCCL is needed. torch reopens it by name, even while freeing it.
        self._store = os.path.join(tempfile.gettempdir(), f"gpt3dist-{os.urandom(16).hex()}")
        self._control, control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        pipes = [Pipe(duplex=False) for _ in range(self._unready)]
        self._outboxes: list[Connection] = [writer for _, writer in pipes]
        inboxes = [reader.fileno() for reader, _ in pipes]
        self._supervisor = spawn(
            "gpt3dist.runtime.local.supervisor",
            [control.fileno(), *self._memory, *inboxes],
            control=control.fileno(),
            memory=self._memory,
            store=self._store,
            inboxes=inboxes,
        )
        control.close()
        for reader, _ in pipes:
            reader.close()
        self._listener = start_thread("ranks", self._listen)
        self._monitor = StopMonitor(timeout, self._processes, self._give_up)

    def compare_checkpoints(self, settings: Settings, checkpoint: "Checkpoint") -> None:
        """The others compare when they open theirs."""
        self._files_version = checkpoint.files.version

    def agree(self, settings: Settings, config: "GPT3Config", capacity: Capacity) -> Capacity:
        """Fork the ranks, which then load their shards."""
        orders = {
            "settings": dataclasses.asdict(settings),
            "capacity": vars(capacity),
            "files_version": self._files_version,
        }
        with contextlib.suppress(OSError):  # the listener reports a dead supervisor
            self._control.send(json.dumps(orders).encode())
        return capacity

    def site(self, settings: Settings) -> "Site":
        from gpt3dist.runtime.links import local_site

        return local_site(settings, 0, self._memory, self._store)

    def wait_until_ready(self) -> None:
        self.watch.wait_for(lambda: not self._unready and len(self.pids) > 1)

    def send(self, message: Any, ranks: range) -> None:
        for rank in ranks:
            self._outboxes[rank - 1].send_bytes(message)

    def blame(self, symptom: Exception) -> Exception:
        if (cause := self.watch.explain(symptom)) is symptom:
            self.watch.fail_as_reported(failure_report(0, symptom))
            self._control.shutdown(socket.SHUT_RDWR)
        return cause

    def stop(self) -> None:
        super().stop()
        self._monitor.close()
        self._end_ranks()

    def close(self) -> None:
        self._listener.join()
        self._control.close()
        for outbox in self._outboxes:
            outbox.close()
        for fd in self._memory:
            os.close(fd)
        Path(self._store).unlink(missing_ok=True)

    def _processes(self) -> dict[int, str]:
        ranks = {pid: f"rank {rank}" for rank, pid in enumerate(self.pids) if rank}
        return ranks | {self._supervisor.pid: "the supervisor of the ranks"}

    def _give_up(self, error: EngineError) -> None:
        self.watch.fail(error)
        self._end_ranks()  # rank 0 may be blocked on a stopped rank's full pipe

    def _end_ranks(self) -> None:
        """The supervisor is asked first, since only it can reap the ranks."""
        supervisor = self._supervisor
        self._control.shutdown(socket.SHUT_RDWR)
        forked = len(self.pids) > 1  # until then it may be importing, and not listening
        for number in (signal.SIGCONT, signal.SIGKILL) if forked else (signal.SIGKILL,):
            if supervisor.returncode is None:  # or its id could be another process's by now
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(supervisor.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                supervisor.wait(EXIT_SECONDS)

    def _listen(self) -> None:
        watch = self.watch
        with contextlib.suppress(OSError):
            while data := self._control.recv(REPORT_BYTES):
                report = json.loads(data)
                if "error" in report:
                    watch.fail_as_reported(report)
                with watch.changed:
                    self.pids += report.get("pids", ())
                    self._unready -= "ready" in report
                    watch.loading = self._unready > 0
                    watch.changed.notify_all()
        watch.fail(EngineError("the process that supervises the ranks has died"))
