"""Connecting a rank to its tensor-parallel group, and to the pipeline stages before and after it.

CPU ranks on one host use shared memory. The rest go through `distributed`, and so torch.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gpt3dist.errors import EngineError
from gpt3dist.ops.interface import Group, SingleRank
from gpt3dist.ops.native.library import is_built
from gpt3dist.ops.native.shared import SharedGroup
from gpt3dist.runtime.placement import has_own_gpus
from gpt3dist.runtime.settings import Settings

Transfer = Callable[[Any], None]  # of [tokens, hidden_size] fp32 rows, an array or a tensor

_SLOT_BYTES = 1 << 31  # more than one write can take; the file is sparse


class LocalFiles(NamedTuple):
    """What the workers that a Generator starts inherit from it, in place of a port."""

    all_reduce: list[int]  # a memory file for each stage
    activations: int  # a memory file for the rows that pass between stages
    semaphores: list[int]  # an eventfd for each rank that has a stage before it
    store: str  # the path of a FileStore, which is made only if gloo or NCCL is needed


@dataclass(frozen=True)
class Rendezvous:
    """How the ranks of one model find each other."""

    store: Callable[[], Any]  # makes a torch.distributed.Store
    address: str | None  # this host's, for gloo
    memory: str | None  # the path of a memory file for this rank's stage, if it is on one host
    own_gpus: bool  # NCCL refuses two ranks on one GPU
    local: LocalFiles | None = None


@dataclass
class ProcessGroups:
    tp: Group = field(default_factory=SingleRank)
    receive: Transfer | None = None  # fills its argument from the previous stage
    send: Transfer | None = None  # to the next stage
    aborts: list[Callable[[], object]] = field(default_factory=list)  # each ends some waits
    nccl: list[Any] = field(default_factory=list)  # groups that an NcclMonitor aborts instead

    def abort(self, error: Exception) -> None:
        for abort in self.aborts:
            abort()


def local_rendezvous(settings: Settings, rank: int, files: LocalFiles) -> Rendezvous:
    def store() -> Any:
        from torch.distributed import FileStore

        return FileStore(files.store, -1)

    memory = f"/proc/self/fd/{files.all_reduce[rank // settings.tp]}"
    return Rendezvous(store, "127.0.0.1", memory, has_own_gpus(settings, settings.ranks), files)


def connect(
    settings: Settings, rank: int, rendezvous: Rendezvous, device: str, spin: bool
) -> ProcessGroups:
    """Every rank calls this at the same time.

    The ranks of a stage all hold the whole residual stream, so each sends it to its counterpart
    in the next stage, which is rank - tp.
    """
    tp, groups = settings.tp, ProcessGroups()
    if tp > 1 and device == "cpu" and rendezvous.memory and is_built():
        groups.tp = shared = SharedGroup(os.open(rendezvous.memory, os.O_RDWR), rank % tp, tp, spin)
        groups.aborts.append(shared.abort)
    elif tp > 1:
        from gpt3dist.runtime.distributed import connect_tp_group

        connect_tp_group(groups, settings, rank, rendezvous, device)
    if settings.pp > 1 and device == "cpu" and rendezvous.local:
        if rank >= tp:
            groups.send = ActivationQueue(rendezvous.local, rank - tp, settings.pp).send
        if rank + tp < settings.ranks:
            inbox = ActivationQueue(rendezvous.local, rank, settings.pp)
            groups.receive = inbox.receive
            groups.aborts.append(inbox.abort)
    elif settings.pp > 1:
        from gpt3dist.runtime.distributed import connect_stages

        connect_stages(groups, settings, rank, rendezvous, device)
    return groups


class ActivationQueue:
    """One end of the queue that carries rows to the rank `receiver`, in shared memory.

    It is a ring with a slot for each of the `depth` steps that can be in flight, so a send never
    waits, and must never be further ahead. The receiver's eventfd counts the full slots.
    """

    def __init__(self, files: LocalFiles, receiver: int, depth: int) -> None:
        self._file, self._semaphore = files.activations, files.semaphores[receiver]
        self._first_slot, self._depth = receiver * depth, depth
        self._transfers, self._aborted = 0, False

    def send(self, rows: Any) -> None:
        data = np.asarray(rows).tobytes()
        if os.pwrite(self._file, data, self._next_offset()) < len(data):
            raise MemoryError("no memory is left for the rows that pass between pipeline stages")
        os.eventfd_write(self._semaphore, 1)

    def receive(self, rows: Any) -> None:
        if not self._aborted:
            os.eventfd_read(self._semaphore)
        if self._aborted:
            raise EngineError("another rank has stopped")
        rows = np.asarray(rows)
        data = os.pread(self._file, rows.nbytes, self._next_offset())
        rows[...] = np.frombuffer(data, rows.dtype).reshape(rows.shape)

    def abort(self) -> None:
        """Make `receive` raise, now and from now on. Any thread may call this."""
        self._aborted = True
        os.eventfd_write(self._semaphore, 1)

    def _next_offset(self) -> int:
        self._transfers += 1
        return (self._first_slot + self._transfers % self._depth) * _SLOT_BYTES
