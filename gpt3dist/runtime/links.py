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
from gpt3dist.runtime.nccl import nccl_group
from gpt3dist.runtime.placement import cards
from gpt3dist.runtime.settings import Settings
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
    nccl_groups: list[dist.ProcessGroup] = field(default_factory=list)  # for an NcclMonitor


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
                nccl = nccl_group(store, rank, settings.tp, device)
                links = Links(DistributedGroup(nccl), nccl_groups=[nccl])
            else:
                wire = Wire(store, rank, settings.tp, site.address)
                links = Links(DistributedGroup(wire.group), aborts=[wire.abort])  # type: ignore[arg-type]
    if settings.pp > 1:
        store = dist.PrefixStore(f"column{rank}", site.store())
        # The ranks of a stage all hold the whole stream, so each feeds its own twin in the next.
        if device.type == "cuda" and _all_stages(site.own_cards, store, place, settings.pp):
            _join_stages_over_nccl(links, store, place, settings.pp, device)
        else:
            # No more than `pp` plans are in flight, so a stage never waits for the next to receive.
            wire = Wire(store, place, settings.pp, site.address, backlog=settings.pp + 1)
            _join_stages_over_gloo(links, wire)
    return links


def _all_stages(answer: bool, store: dist.Store, place: int, stages: int) -> bool:
    """Whether every stage answers yes. On different hosts they may not."""
    store.set(f"answer{place}", str(answer))
    return all(store.get(f"answer{other}") == b"True" for other in range(stages))


def _join_stages_over_nccl(
    links: Links, store: dist.Store, place: int, stages: int, device: torch.device
) -> None:
    """Each two adjacent stages form a group, in which the earlier, as rank 0, broadcasts.

    That is a send, for which torch would make the same two-rank communicator at first use, where
    it could not be aborted. The CUDA stream waits for it and the host does not, so a GPU never runs
    two groups' kernels at once, which could deadlock.
    """

    def transfer(pair: int, rank: int) -> Callable[[Tensor], None]:
        group = nccl_group(dist.PrefixStore(f"pair{pair}", store), rank, 2, device)
        links.nccl_groups.append(group)
        return DistributedGroup(group).broadcast

    links.send = transfer(place - 1, 0) if place else None
    links.receive = transfer(place, 1) if place + 1 < stages else None


def _join_stages_over_gloo(links: Links, wire: Wire) -> None:
    place = wire.group.rank()

    def receive(rows: Tensor) -> None:
        rows.copy_(wire.receive(torch.empty(rows.shape, dtype=rows.dtype), place + 1))

    def send(rows: Tensor) -> None:
        wire.send(torch.empty(rows.shape, dtype=rows.dtype).copy_(rows), place - 1)

    links.receive = receive if place + 1 < wire.group.size() else None
    links.send = send if place else None
    links.aborts.append(wire.abort)
