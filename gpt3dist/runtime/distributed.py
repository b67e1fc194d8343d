"""What goes over torch.distributed: gloo channels, NCCL groups, and ranks connected by them.

A failure here becomes an error. It never ends the caller's process or leaves it waiting.
"""

import contextlib
import logging
import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import ErrorType

from gpt3dist.errors import EngineError
from gpt3dist.parallel.group import DistributedGroup
from gpt3dist.runtime.failures import FailureMonitor, start_thread
from gpt3dist.runtime.process_groups import ProcessGroups, Rendezvous, Transfer
from gpt3dist.runtime.settings import Settings

log = logging.getLogger("gpt3dist")

CONNECT_TIMEOUT = timedelta(minutes=5)
FOREVER = timedelta(days=36500)  # a dead rank is noticed elsewhere, and an idle one is no fault

_DATA, _NEVER_SENT = 0, 1  # tags
_HEAD_BYTES = 1024  # a length and the start of a message; most need no second part
_MOMENT = timedelta(milliseconds=1)

# By default torch's watchdog and heartbeat threads abort the process on a timeout, an NCCL error
# or a CUDA error. A group reads these variables once, in its constructor, and has no options for
# them, so the caller's own groups keep their settings.
_GROUP_ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # only record an error, for NcclMonitor to find
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",  # the thread that runs the model meets these too
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "10",  # else an error stalls the group for a minute
    "TORCH_NCCL_BLOCKING_WAIT": "0",  # a wait on the host cannot be captured in a graph
}
_POLL_SECONDS = 1
_ABORT_SECONDS = 10

_environment_lock = threading.Lock()


def connect_tp_group(
    groups: ProcessGroups, settings: Settings, rank: int, rendezvous: Rendezvous, device: str
) -> None:
    """Sets `groups.tp`: NCCL if every rank of the stage has its own GPU, and otherwise gloo."""
    pp_rank, tp_rank = divmod(rank, settings.tp)
    store = dist.PrefixStore(f"stage{pp_rank}", rendezvous.store())
    if rendezvous.own_gpus:
        group = nccl_group(store, tp_rank, settings.tp, device)
        groups.nccl.append(group)
    else:
        channel = Channel(store, tp_rank, settings.tp, rendezvous.address)
        group = channel.group
        groups.aborts.append(channel.abort)
    groups.tp = DistributedGroup(group)


def connect_stages(
    groups: ProcessGroups, settings: Settings, rank: int, rendezvous: Rendezvous, device: str
) -> None:
    """Sets `groups.send` and `groups.receive`. Rows flow from the highest `pp_rank` to 0."""
    (pp_rank, tp_rank), pp = divmod(rank, settings.tp), settings.pp
    store = dist.PrefixStore(f"column{tp_rank}", rendezvous.store())

    def over_nccl(pair: int, place: int) -> Transfer:
        """Each two adjacent stages form a group, in which the earlier, as rank 0, broadcasts.

        That is a send, for which torch would make the same two-rank communicator at first use,
        where it could not be aborted. The CUDA stream waits for it and the host does not, so a GPU
        never runs two groups' kernels at once, which could deadlock.
        """
        groups.nccl.append(nccl_group(dist.PrefixStore(f"pair{pair}", store), place, 2, device))
        return DistributedGroup(groups.nccl[-1]).broadcast

    store.set(f"own_gpus{pp_rank}", str(rendezvous.own_gpus))  # hosts can differ in this
    if all(store.get(f"own_gpus{other}") == b"True" for other in range(pp)):
        groups.send = over_nccl(pp_rank - 1, 0) if pp_rank else None
        groups.receive = over_nccl(pp_rank, 1) if pp_rank + 1 < pp else None
        return
    # No more than `pp` steps are in flight, so a stage never waits for the next to receive.
    channel = Channel(store, pp_rank, pp, rendezvous.address, backlog=pp + 1)

    def send(rows: Any) -> None:
        rows = _as_tensor(rows)
        channel.send(torch.empty(rows.shape, dtype=rows.dtype).copy_(rows), pp_rank - 1)

    def receive(rows: Any) -> None:
        rows = _as_tensor(rows)
        rows.copy_(channel.receive(torch.empty(rows.shape, dtype=rows.dtype), pp_rank + 1))

    groups.send = send if pp_rank else None
    groups.receive = receive if pp_rank + 1 < pp else None
    groups.aborts.append(channel.abort)


def _as_tensor(rows: np.ndarray | Tensor) -> Tensor:
    return torch.from_numpy(rows) if isinstance(rows, np.ndarray) else rows


def gloo_group(
    store: dist.Store, rank: int, size: int, address: str | None, timeout: timedelta
) -> Any:
    """A gloo group that listens on `address`, connects within `timeout`, and then waits for ever.

    torch has no public way to choose a group's address or to change its timeout, so every use of
    its private gloo interface is here. With no `address`, gloo chooses one.
    """
    gloo: Any = dist.ProcessGroupGloo
    if address is None:
        group = gloo(store, rank, size, timeout)
    else:
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
        group = gloo(store, rank, size, options)
    group._set_default_timeout(FOREVER)
    return group


class Channel:
    """Point-to-point messages over gloo: sends that do not block, and waits that can be ended."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        address: str | None,
        backlog: int = 64,
        timeout: timedelta = CONNECT_TIMEOUT,
    ) -> None:
        """A send blocks only when `backlog` earlier ones to that peer have not been received."""
        self.group = gloo_group(store, rank, size, address, timeout)
        self._backlog = backlog
        self._unfinished: dict[int, deque[dist.Work]] = defaultdict(deque)

    def send(self, tensor: Tensor, peer: int) -> None:
        """`tensor` must not be changed afterwards. One thread at a time."""
        unfinished = self._unfinished[peer]
        if len(unfinished) >= self._backlog:
            unfinished.popleft().wait(FOREVER)
        unfinished.append(self.group.send([tensor], peer, _DATA))

    def receive(self, tensor: Tensor, peer: int) -> Tensor:
        self.group.recv([tensor], peer, _DATA).wait(FOREVER)
        return tensor

    def send_bytes(self, data: bytes, peer: int) -> None:
        framed = bytearray(len(data).to_bytes(8, "little") + data).ljust(_HEAD_BYTES, b"\0")
        whole = torch.frombuffer(framed, dtype=torch.uint8)
        self.send(whole[:_HEAD_BYTES], peer)
        if len(whole) > _HEAD_BYTES:
            self.send(whole[_HEAD_BYTES:], peer)

    def receive_bytes(self, peer: int) -> bytes:
        framed = self._receive_part(_HEAD_BYTES, peer)
        end = 8 + int.from_bytes(framed[:8], "little")
        if end > _HEAD_BYTES:
            framed += self._receive_part(end - _HEAD_BYTES, peer)
        return framed[8:end]

    def abort(self) -> None:
        """Make every wait raise. Gloo's own `abort` does nothing, but a timeout closes a group."""
        for peer in range(self.group.size()):
            if peer != self.group.rank():
                with contextlib.suppress(RuntimeError):
                    never = self.group.recv([torch.empty(1)], peer, _NEVER_SENT)
                    never.wait(_MOMENT)

    def _receive_part(self, size: int, peer: int) -> bytes:
        return self.receive(torch.from_numpy(np.empty(size, np.uint8)), peer).numpy().tobytes()


def nccl_group(store: dist.Store, rank: int, size: int, device: str) -> dist.ProcessGroup:
    """Every rank of the group calls this at the same time."""
    torch.cuda.set_device(device)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = FOREVER
    with _environment(_GROUP_ENVIRONMENT):
        group = dist.ProcessGroupNCCL(store, rank, size, options)
    # NCCL connects at its first collective, which `abort` cannot end; so make that one here.
    group.allreduce([torch.zeros(1, dtype=torch.float32, device=device)]).wait()  # type: ignore[attr-defined]
    return group  # type: ignore[return-value]


class NcclMonitor:
    """Reports the groups' errors to `failures`, and aborts their kernels once any rank has failed.

    Each group has a thread, since an abort may not return while another group's kernel still runs.
    They are started now because Python 3.12 starts none at exit, when an engine may close.
    """

    def __init__(self, groups: Sequence[dist.ProcessGroup], failures: FailureMonitor) -> None:
        self._failures, self._closing = failures, False
        self._threads = [start_thread("nccl", self._run, group) for group in groups]

    def close(self) -> None:
        """Call after freeing the CUDA graphs that use the groups: an abort waits for that."""
        with self._failures.changed:
            self._closing = True
            self._failures.changed.notify_all()
        for thread in self._threads:
            thread.join(_ABORT_SECONDS)
            if thread.is_alive():
                log.warning("NCCL has not shut down in %d s, and keeps its memory", _ABORT_SECONDS)

    def _run(self, group: "dist.ProcessGroupNCCL") -> None:
        # An aborted collective leaves garbage and raises nothing. Waiting under the monitor's lock
        # puts the abort after all its callbacks, so the generation loop already discards results.
        failures = self._failures
        with failures.changed:
            while not failures.changed.wait_for(
                lambda: failures.error or self._closing, _POLL_SECONDS
            ):
                if group.get_error() != ErrorType.SUCCESS:
                    failures.fail(EngineError("NCCL has failed; NCCL_DEBUG=WARN shows why"))
        group.abort()


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    with _environment_lock:
        before = {name: os.environ[name] for name in values if name in os.environ}
        os.environ.update(values)
        try:
            yield
        finally:
            for name in values.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)
