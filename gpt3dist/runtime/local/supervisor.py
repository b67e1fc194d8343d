"""The process that forks this host's other ranks, reports the first to end, and kills the rest."""

import contextlib
import ctypes
import gc
import json
import os
import select
import signal
import socket
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

from gpt3dist.runtime.local.followers import REPORT_BYTES
from gpt3dist.runtime.watch import failure_report

_PR_SET_PDEATHSIG = 1
_SYMPTOM_SECONDS = 0.5


def main(control: int, memory: list[int], store: str, inboxes: list[int]) -> NoReturn:
    channel, leader = socket.socket(fileno=control), os.getppid()
    # Only while importing: the signal comes when the *thread* that started this process ends.
    _signal_when_orphaned(signal.SIGKILL)
    from gpt3dist.runtime.local.forked import follow

    _signal_when_orphaned(signal.SIGCONT)  # harmless, unless it must wake to kill the ranks

    def report(**fields: Any) -> None:
        with contextlib.suppress(OSError):  # rank 0 has gone
            channel.send(json.dumps(fields).encode())

    orders = channel.recv(REPORT_BYTES)
    if not orders:
        os._exit(0)
    gc.freeze()  # a collection would write to every object, and so copy it in every rank
    parent, pids = os.getpid(), []
    for rank, inbox in enumerate(inboxes, 1):
        if pid := os.fork():
            pids.append(pid)
            os.close(inbox)
            continue
        try:
            _signal_when_orphaned(signal.SIGKILL)
            if os.getppid() == parent:
                follow(rank, json.loads(orders), inbox, memory, store, report)
        except BaseException as error:
            if isinstance(error, (RuntimeError, EOFError)):  # perhaps a link that a death broke
                time.sleep(_SYMPTOM_SECONDS)
            report(**failure_report(rank, error))
        finally:
            os._exit(0)
    report(pids=pids)

    def kill_all() -> None:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    def watch_leader() -> None:
        closed = select.poll()
        closed.register(channel, select.POLLIN)
        # A fork of rank 0 can keep its end open after it has died.
        while not closed.poll(1000) and os.getppid() == leader:
            pass
        with ending:
            kill_all()

    ending = threading.Lock()
    threading.Thread(target=watch_leader, daemon=True).start()
    # Not reaped yet, so no pid can pass to another process while we may still signal it.
    ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    assert ended is not None
    status = ended.si_status
    how = (
        "exited"
        if ended.si_code == os.CLD_EXITED
        else f"was killed by {signal.Signals(status).name}"
    )
    report(kind="EngineError", error=f"rank {pids.index(ended.si_pid) + 1} {how}")
    ending.acquire()
    kill_all()
    for pid in pids:
        os.waitpid(pid, 0)
    Path(store).unlink(missing_ok=True)
    os._exit(0)


def _signal_when_orphaned(number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
