"""Rank 0, in the caller's process: it hands each plan to the others and runs its own shard."""

import dataclasses
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.model.layout import Shard, StoredTensor, canonical_tensors
from gpt3dist.ops.native.shared import SharedGroup
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.selection import Logits
from gpt3dist.parallel.group import SingleRank
from gpt3dist.runtime.host import free_memory
from gpt3dist.runtime.links import local_links, shard_of
from gpt3dist.runtime.placement import device_of, make_backend, may_spin, settle
from gpt3dist.runtime.processes import Followers
from gpt3dist.runtime.rank import Command, Links, Rank, WithProgress
from gpt3dist.runtime.settings import Settings
from gpt3dist.runtime.sizing import plan_capacity, shards, weight_bytes


class Leader:
    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, followers: Followers | None
    ) -> None:
        config = checkpoint.config
        self.settings = settings = settle(settings, config, settings.ranks)
        self._followers, self._queue = followers, deque[np.ndarray]()
        ops = make_backend(settings, device_of(settings, 0), may_spin(settings, settings.ranks))
        self.capacity = plan_capacity(settings, config, ops, shards(settings, config))
        self.exact = settings.backend == "native"
        shard, self._links = shard_of(settings, config, 0), Links(SingleRank())
        with self._explained():
            if followers:
                orders = {"settings": settings, "capacity": self.capacity}
                followers.start({name: dataclasses.asdict(x) for name, x in orders.items()})
                self._links = local_links(settings, 0, followers.memory_fd, followers.store_fd)
                self.on_error(lambda error: None)
            with _progress(checkpoint.tensors, shard) as tensors:
                self._rank = Rank(shard, tensors, ops, self._links, self.capacity)
            if followers:
                followers.wait_until_ready()
        self._draft_bytes = self._rank.program.draft_bytes()
        self.draft_share = self._draft_bytes / weight_bytes(settings, shard)

    def on_error(self, callback: Callable[[Exception], None]) -> None:
        """Tell `callback` when another rank fails, and end this rank's waits for it."""
        group = self._links.group

        def react(error: Exception) -> None:
            callback(error)
            if isinstance(group, SharedGroup):
                group.abort()

        if self._followers:
            self._followers.on_error(react)

    def launch(self, plan: Plan) -> None:
        self._send(plan.data)

    def finish(self) -> Logits:
        logits = self._obey()
        assert logits is not None
        return logits

    def build_draft(self) -> bool:
        if 2 * self._draft_bytes * self.settings.ranks > free_memory():
            return False
        self._send(Command.BUILD_DRAFT.message)
        self._obey()
        return True

    def close(self) -> None:
        """Free the weights and KV memory."""
        del self._rank, self._links

    def _send(self, message: np.ndarray) -> None:
        self._queue.append(message)
        if self._followers:
            with self._explained():
                self._followers.broadcast(message)

    def _obey(self) -> Logits | None:
        with self._explained():
            return self._rank.obey(self._queue.popleft())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as symptom:
            cause = self._followers.explain(symptom) if self._followers else symptom
            if cause is symptom:
                raise
            raise cause from None


@contextmanager
def _progress(
    tensors: Mapping[str, StoredTensor], shard: Shard
) -> Iterator[Mapping[str, StoredTensor]]:
    """A bar on a terminal. The ranks load side by side, so rank 0 stands for them all."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield tensors
        return
    from tqdm import tqdm

    specs = canonical_tensors(shard.config)
    sizes = {name: math.prod(spec.shape) for name, spec in specs.items() if shard.holds(name)}
    with tqdm(
        desc="loading", total=sum(sizes.values()), unit=" weights", unit_scale=True, leave=False
    ) as bar:
        yield WithProgress(tensors, lambda name: bar.update(sizes.get(name, 0)))
