"""Joining the ranks that torchrun started."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch.distributed as dist

from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.runtime.cluster.hub import Hub, join_timeout, joining
from gpt3dist.runtime.cluster.team import Team
from gpt3dist.runtime.launcher import launched_rank, launched_ranks
from gpt3dist.runtime.member import Member
from gpt3dist.runtime.settings import Settings


class _Launch:
    """A process is launched once, so this is its own state."""

    replicas = 1
    hub: Hub | None = None


@contextlib.contextmanager
def replicated(count: int) -> Iterator[None]:
    """A Generator made here cuts the launch into `count` models, and returns on each one's lead."""
    _Launch.replicas = count
    try:
        yield
    finally:
        _Launch.replicas = 1


def joined_hub() -> Hub:
    assert _Launch.hub is not None
    return _Launch.hub


def lead_or_serve(settings: Settings, opener: Callable[[], Checkpoint]) -> Team:
    """Returns on a model's first rank. The others exit when rank 0 closes or any rank fails."""
    if _Launch.hub:
        raise ValueError(
            "a torchrun launch has one Generator, and the other ranks exit when it closes; "
            "use that one for all the work, or launch again"
        )
    _check_size(settings, _Launch.replicas)
    hub = _Launch.hub = Hub(_store(), launched_rank(), launched_ranks())
    team = Team(hub, settings.ranks)
    if hub.rank:
        logging.getLogger("gpt3dist").setLevel(logging.ERROR)  # rank 0 gives the warnings
        hub.watch.on_error(lambda error: _exit(hub, error))
    if team.seat.number:
        try:
            team.serve(_load(settings, opener(), team))
        except Exception as symptom:
            team.blame(symptom)
    return team


def _load(settings: Settings, checkpoint: Checkpoint, team: Team) -> Member:
    team.compare_checkpoints(settings, checkpoint)
    member = Member(settings, checkpoint, team)
    checkpoint.files.check()
    return member


def _check_size(settings: Settings, replicas: int) -> None:
    if (needed := settings.ranks * replicas) != (world := launched_ranks()):
        degrees = f"tp {settings.tp} x pp {settings.pp}" + f" x dp {replicas}" * (replicas > 1)
        raise ValueError(
            f"the world size is {world}, but {degrees} takes {needed}; "
            f"launch {needed} rank(s), or choose degrees whose product is {world}"
        )


def _store() -> dist.Store:
    if dist.group.WORLD is not None:
        store = dist.group.WORLD.get_group_store()
    else:
        with joining():
            store, _, _ = next(dist.rendezvous("env://", timeout=join_timeout()))
    # torchrun's store outlives a restart of its workers.
    return dist.PrefixStore(f"gpt3dist{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


def _exit(hub: Hub, error: Exception) -> NoReturn:
    """From any thread, whatever the others wait for. The rest of the script is rank 0's."""
    with contextlib.suppress(OSError, ValueError):
        if not hub.parted:
            sys.stderr.write(f"gpt3dist: rank {hub.rank} stops: {' '.join(str(error).split())}\n")
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(0 if hub.parted else 1)
