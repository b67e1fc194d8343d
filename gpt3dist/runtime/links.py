"""Connecting the ranks that one Generator starts."""

import os
from datetime import timedelta

import torch.distributed as dist

from gpt3dist.model.config import GPT3Config
from gpt3dist.model.layout import Shard
from gpt3dist.ops.interface import Group
from gpt3dist.ops.native.library import is_built
from gpt3dist.ops.native.shared import SharedGroup
from gpt3dist.parallel.group import DistributedGroup, SingleRank
from gpt3dist.runtime.placement import cards, may_spin
from gpt3dist.runtime.rank import Links
from gpt3dist.runtime.settings import Settings


def shard_of(settings: Settings, config: GPT3Config, number: int) -> Shard:
    """Rank 0 is in the last stage, so the logits arise where tokens are chosen."""
    place, rank = divmod(number, settings.tp)
    return Shard(config, settings.tp, rank, settings.pp, settings.pp - 1 - place)


def local_links(settings: Settings, number: int, memory_fd: int, store_fd: int) -> Links:
    return Links(_group(settings, number, memory_fd, store_fd))


def _group(settings: Settings, rank: int, memory_fd: int, store_fd: int) -> Group:
    if settings.tp == 1:
        return SingleRank()
    if settings.device == "cpu" and is_built():
        return SharedGroup(os.dup(memory_fd), rank, settings.tp, may_spin(settings, settings.ranks))
    store = dist.FileStore(f"/proc/self/fd/{store_fd}", -1)
    if settings.device != "cpu" and settings.ranks <= len(cards(settings.device)):
        return DistributedGroup(dist.ProcessGroupNCCL(store, rank, settings.tp))
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = timedelta(minutes=30)
    return DistributedGroup(dist.ProcessGroupGloo(store, rank, settings.tp, options))
