"""NCCL process groups whose failures become errors, and never end the caller's process."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from gpt3dist.errors import EngineError
from gpt3dist.runtime.watch import Watch, start_thread
from gpt3dist.runtime.wire import FOREVER

log = logging.getLogger("gpt3dist")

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


def nccl_group(store: dist.Store, rank: int, size: int, device: torch.device) -> dist.ProcessGroup:
    """Every rank of the group calls this at the same time."""
    torch.cuda.set_device(device)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = FOREVER
    with _environment(_GROUP_ENVIRONMENT):
        group = dist.ProcessGroupNCCL(store, rank, size, options)
    # NCCL meets at its first collective, which `abort` cannot end; so make that one here.
    group.allreduce([torch.zeros(1, dtype=torch.float32, device=device)]).wait()  # type: ignore[attr-defined]
    return group  # type: ignore[return-value]


class NcclMonitor:
    """Reports the groups' errors to `watch`, and aborts their kernels once any rank has failed.

    Each group has a thread, since an abort may not return while another group's kernel still runs.
    They are started now because Python 3.12 starts none at exit, when an engine may close.
    """

    def __init__(self, groups: Sequence[dist.ProcessGroup], watch: Watch) -> None:
        self._watch, self._closing = watch, False
        self._threads = [start_thread("nccl", self._run, group) for group in groups]

    def close(self) -> None:
        """Call after freeing the CUDA graphs that use the groups: an abort waits for that."""
        with self._watch.changed:
            self._closing = True
            self._watch.changed.notify_all()
        for thread in self._threads:
            thread.join(_ABORT_SECONDS)
            if thread.is_alive():
                log.warning("NCCL has not shut down in %d s, and keeps its memory", _ABORT_SECONDS)

    def _run(self, group: "dist.ProcessGroupNCCL") -> None:
        # An aborted collective leaves garbage and raises nothing. Waiting under the watch's lock
        # puts the abort after all its callbacks, so the generation loop already discards results.
        watch = self._watch
        with watch.changed:
            while not watch.changed.wait_for(lambda: watch.error or self._closing, _POLL_SECONDS):
                if group.get_error() != ErrorType.SUCCESS:
                    watch.fail(EngineError("NCCL has failed; NCCL_DEBUG=WARN shows why"))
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
