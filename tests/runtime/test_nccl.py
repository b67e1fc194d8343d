"""The logic around NCCL, with gloo standing in for it. tests/gpu/test_nccl.py has the real one."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from gpt3dist import Generator
from gpt3dist.errors import EngineError
from gpt3dist.runtime import distributed, worker
from gpt3dist.runtime.distributed import NcclMonitor
from gpt3dist.runtime.failures import FailureMonitor
from gpt3dist.runtime.process_groups import ProcessGroups, Rendezvous, connect
from gpt3dist.runtime.settings import Settings

from .launching import wait_until


class FakeGroup:
    def __init__(self, aborted=lambda: None):
        self.error, self.aborts, self._aborted = ErrorType.SUCCESS, [], aborted

    def get_error(self):
        return self.error

    def abort(self):
        self.aborts.append(self._aborted())


def nccl_threads():
    return [thread for thread in threading.enumerate() if thread.name.endswith("nccl")]


@pytest.mark.parametrize("last_stage_shares_a_gpu", [False, True])
def test_stages_pass_their_rows_on(monkeypatch, last_stage_shares_a_gpu):
    def gloo_group(store, rank, size, device):
        return dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=60))

    monkeypatch.setattr(distributed, "nccl_group", gloo_group)
    settings, store, done = Settings(tp=2, pp=3), dist.HashStore(), threading.Barrier(6)

    def rank(number):
        site = Rendezvous(
            lambda: store, "127.0.0.1", None, number > 1 or not last_stage_shares_a_gpu
        )
        link, seen = connect(settings, number, site, "cuda", False), []
        for count in 3, 1:
            rows = torch.zeros(count, 4)
            if link.receive:
                link.receive(rows)
            link.tp.all_reduce(rows)
            rows += number
            if link.send:
                link.send(rows)
            seen.append(rows.unique().tolist())
        done.wait(60)
        return seen, len(link.nccl)

    with ThreadPoolExecutor(6) as pool:
        seen, groups = zip(*pool.map(rank, range(6)), strict=True)
    assert list(seen) == [[[total]] * 2 for total in (23, 24, 11, 12, 4, 5)]
    assert groups == ((0, 0, 1, 1, 1, 1) if last_stage_shares_a_gpu else (2, 2, 3, 3, 2, 2))


def test_only_our_groups_get_the_watchdog_settings(monkeypatch):
    class Recording:
        Options = type("Options", (), {})

        def __init__(self, store, rank, size, options):
            self.environment, self.timeout = dict(os.environ), options._timeout
            self.allreduce = dist.ProcessGroupGloo(store, rank, size).allreduce

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Recording, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun sets it
    before = dict(os.environ)
    group = distributed.nccl_group(dist.HashStore(), 0, 1, "cpu")
    assert group.environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert group.timeout > timedelta(days=365) and dict(os.environ) == before


def test_an_nccl_error_stops_the_engine_before_any_group_is_aborted(monkeypatch):
    monkeypatch.setattr(distributed, "_POLL_SECONDS", 0.01)
    failures, stopped, together = FailureMonitor(), [], threading.Barrier(2)
    groups = [FakeGroup(lambda: (len(stopped), together.wait(60))[0]) for _ in range(2)]
    monitor = NcclMonitor(groups, failures)
    failures.on_error(lambda error: threading.Event().wait(0.05) or stopped.append(error))
    groups[1].error = ErrorType.COMM_ERROR
    wait_until(lambda: all(group.aborts for group in groups))
    monitor.close()
    assert isinstance(failures.error, EngineError) and "NCCL" in str(failures.error)
    assert [group.aborts for group in groups] == [[1], [1]] and not nccl_threads()


@pytest.mark.parametrize("loads", [True, False])
def test_an_engine_aborts_and_joins_without_a_new_thread(monkeypatch, loads):
    def refuse(*_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    def fail(*_):
        monkeypatch.setattr(threading.Thread, "start", refuse)
        raise MemoryError

    group = FakeGroup()
    monkeypatch.setattr(worker, "ProcessGroups", lambda: ProcessGroups(nccl=[group]))
    if loads:
        with Generator("random:tiny", device="cpu"):
            assert nccl_threads() and not group.aborts
            monkeypatch.setattr(threading.Thread, "start", refuse)
    else:
        monkeypatch.setattr(worker, "ModelRunner", fail)
        with pytest.raises(MemoryError):
            Generator("random:tiny", device="cpu")
    assert len(group.aborts) == 1 and not nccl_threads()
