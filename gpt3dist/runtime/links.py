"""Connecting a rank to those of its layer, and to the stages before and after it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from gpt3dist.ops.interface import Group
from gpt3dist.ops.native.library import is_built
from gpt3dist.ops.native.shared import SharedGroup
from gpt3dist.parallel.group import DistributedGroup, SingleRank
from gpt3dist.runtime.placement import cards
from gpt3dist.runtime.settings import Settings
from gpt3dist.runtime.watch import start_thread
from gpt3dist.runtime.wire import Wire


@dataclass(frozen=True)
class Site:
    """Where the ranks of one model meet."""

    store: Callable[[], dist.Store]
    address: str | None  # this host's, for gloo
    memory: str | None  # a file that this rank's stage can share, if it is on one host
    own_cards: bool  # NCCL refuses two ranks on one card


@dataclass
class Links:
    group: Group = field(default_factory=SingleRank)
    receive: Callable[[Tensor], None] | None = None
    send: Callable[[Tensor], None] | None = None
    aborts: list[Callable[[], object]] = field(default_factory=list)  # each ends some waits


def has_own_cards(settings: Settings, local_ranks: int) -> bool:
    return settings.device != "cpu" and local_ranks <= len(cards(settings.device))


def local_site(settings: Settings, number: int, memory_fds: list[int], store: str) -> Site:
    memory = f"/proc/self/fd/{memory_fds[number // settings.tp]}"
    own_cards = has_own_cards(settings, settings.ranks)
    return Site(lambda: dist.FileStore(store, -1), "127.0.0.1", memory, own_cards)


def connect(settings: Settings, number: int, site: Site, device: torch.device, spin: bool) -> Links:
    """Every rank calls this at the same time."""
    (place, rank), links = divmod(number, settings.tp), Links()
    if settings.tp > 1:
        if site.memory and device.type == "cpu" and is_built():
            shared = SharedGroup(os.open(site.memory, os.O_RDWR), rank, settings.tp, spin)
            links = Links(shared, aborts=[shared.abort])
        else:
            store = dist.PrefixStore(f"stage{place}", site.store())
            if site.own_cards:
                links = _over_nccl(store, rank, settings.tp, device)
            else:
                wire = Wire(store, rank, settings.tp, site.address)
                links = Links(DistributedGroup(wire.group), aborts=[wire.abort])  # type: ignore[arg-type]
    if settings.pp > 1:
        store = dist.PrefixStore(f"column{rank}", site.store())
        # No more than `pp` plans are in flight, so a stage never waits for the next to receive.
        _join_stages(links, Wire(store, place, settings.pp, site.address, backlog=settings.pp + 1))
    return links


def _over_nccl(store: dist.Store, rank: int, size: int, device: torch.device) -> Links:
    torch.cuda.set_device(device)
    nccl = dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
    group = DistributedGroup(nccl)  # type: ignore[arg-type]
    # NCCL meets at its first collective, which `abort` cannot end; so make that one here.
    group.all_reduce(torch.zeros(1, dtype=torch.float32, device=device))
    # Aborting ends the kernels at once, but may not return until the CUDA graphs are freed.
    return Links(group, aborts=[lambda: start_thread("nccl", nccl.abort)])


def _join_stages(links: Links, wire: Wire) -> None:
    """The ranks of a stage all hold the whole stream, so each feeds its own twin in the next."""
    place = wire.group.rank()

    def receive(rows: Tensor) -> None:
        rows.copy_(wire.receive(torch.empty(rows.shape, dtype=rows.dtype), place + 1))

    def send(rows: Tensor) -> None:
        wire.send(torch.empty(rows.shape, dtype=rows.dtype).copy_(rows), place - 1)

    links.receive = receive if place + 1 < wire.group.size() else None
    links.send = send if place else None
    links.aborts.append(wire.abort)
