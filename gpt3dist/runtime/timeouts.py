"""GPT3DIST_TIMEOUT, and noticing that a process of this host is stopped. No torch is imported."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable

from gpt3dist.errors import EngineError
from gpt3dist.runtime.watch import start_thread

TIMEOUT_VARIABLE = "GPT3DIST_TIMEOUT"
CHECKS = 20  # heartbeats, or looks at a process, within one timeout
EXIT_SECONDS = 5  # how long `close` waits for a killed process, which a hung driver can hold up
_DEFAULT_SECONDS = 30


def timeout_seconds() -> float:
    """How long a rank or replica may be silent before it is given up."""
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_SECONDS)
    with contextlib.suppress(ValueError):
        if 1 <= (seconds := float(text)) <= 86400:
            return seconds
    raise ValueError(f"{TIMEOUT_VARIABLE} must be from 1 to 86400 seconds, not {text!r}")


class StopMonitor:
    """Reports the first process that a signal or a debugger keeps stopped for `seconds`.

    It reads each process's state, which needs nothing from the process. So it also covers imports
    and loading, where a heartbeat would wait for the GIL, and a slow process is never blamed.
    `processes` gives the current process ids, with their names.
    """

    def __init__(
        self,
        seconds: float,
        processes: Callable[[], dict[int, str]],
        report: Callable[[EngineError], None],
    ) -> None:
        self._seconds, self._processes, self._report = seconds, processes, report
        self._closed = threading.Event()
        self._thread = start_thread("stop monitor", self._run)

    def close(self) -> None:
        self._closed.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        # It counts looks and not time, so that suspending the whole job blames nobody.
        looks = Counter[tuple[int, float]]()
        while not self._closed.wait(self._seconds / CHECKS):
            names = self._processes()
            stopped = [(pid, used) for pid in names if (used := _cpu_time_if_stopped(pid)) >= 0]
            looks = Counter({state: looks[state] + 1 for state in stopped})
            for (pid, _), count in looks.items():
                if count >= CHECKS:
                    cause = f"its process ({pid}) was stopped by a signal or a debugger"
                    silence = f"{names[pid]} has not answered for {self._seconds:g} s"
                    return self._report(EngineError(f"{silence}: {cause}"))


def _cpu_time_if_stopped(pid: int) -> float:
    """Or -1. The time tells a stopped process from one that a profiler keeps pausing."""
    import psutil

    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return sum(process.cpu_times()[:2])
    return -1
