"""Ranks without processes."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from torch.distributed import HashStore, ProcessGroupGloo

from gpt3dist.parallel.group import DistributedGroup


def on_ranks(tp, work):
    """What `work(group)` returns on each of `tp` threads joined by gloo."""
    store = HashStore()

    def rank(index):
        return work(DistributedGroup(ProcessGroupGloo(store, index, tp, timedelta(seconds=60))))

    with ThreadPoolExecutor(tp) as pool:
        return list(pool.map(rank, range(tp)))
