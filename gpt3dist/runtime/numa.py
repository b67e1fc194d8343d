"""Keeping a rank's threads, and so the memory that they first touch, on one NUMA node or core."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from gpt3dist.runtime.crew import Seat
from gpt3dist.runtime.settings import Settings

_NODES = Path("/sys/devices/system/node")


def read_nodes(allowed: set[int], folder: Path = _NODES) -> list[set[int]]:
    """The `allowed` CPUs of each node that has any."""
    nodes = sorted(folder.glob("node[0-9]*"), key=lambda node: int(node.name[4:]))
    held = ({int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} & allowed for node in nodes)
    return [cpus for cpus in held if cpus]


def choose_cpus(nodes: list[set[int]], seat: Seat, threads: int) -> set[int] | None:
    """Neighbouring ranks share a node. None if pinning would leave a node idle or crowded."""
    ranks, count = len(seat.neighbours), len(nodes)
    if ranks < 2 or count < 2 or (ranks % count and count % ranks):
        return None
    each = max(1, count // ranks)  # nodes
    shares = [set().union(*nodes[first : first + each]) for first in range(0, count, each)]
    sharing = ranks // len(shares)
    if any(sharing * threads > len(cpus) for cpus in shares):
        return None
    return shares[seat.place // sharing]


def cpus_of(settings: Settings, seat: Seat) -> set[int] | None:
    if settings.device != "cpu" or len(seat.neighbours) == 1:
        return None
    allowed = sorted(os.sched_getaffinity(0))
    ranks, threads = len(seat.neighbours), settings.threads
    if threads == 1 and ranks > len(allowed) and ranks % len(allowed) == 0:
        # Ranks that sleep at every sum are spread badly by the kernel. The first hold the most.
        return {allowed[seat.place % len(allowed)]}
    return choose_cpus(read_nodes(set(allowed)), seat, threads or 1)


@contextmanager
def pinned(cpus: set[int] | None) -> Iterator[None]:
    """Pins this thread for a while. Threads that it starts meanwhile stay pinned."""
    if cpus is None:
        yield
        return
    torch.ones(1 << 20).sum()  # torch's threads are the caller's, so they must start before
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
