"""Setting up a rank in this process, together with the others of its crew."""

import dataclasses
import gc
import logging
import os
import threading
import weakref
from functools import partial

import torch

from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.model.config import GPT3Config
from gpt3dist.runtime.crew import Crew
from gpt3dist.runtime.links import Links, connect
from gpt3dist.runtime.nccl import NcclMonitor
from gpt3dist.runtime.numa import cpus_of, pinned
from gpt3dist.runtime.placement import cards, device_of, make_backend, may_spin, settle, shard_of
from gpt3dist.runtime.progress import loading_bar
from gpt3dist.runtime.rank import Rank
from gpt3dist.runtime.settings import Settings
from gpt3dist.runtime.sizing import plan_capacity

log = logging.getLogger("gpt3dist")


class Member:
    @torch.inference_mode(False)  # or the engine's thread could not write to its own tensors
    def __init__(self, settings: Settings, checkpoint: Checkpoint, crew: Crew) -> None:
        config, seat = checkpoint.config, crew.seat
        self.settings = settings = _settle_together(settings, config, crew)
        self.shard = shard_of(settings, config, seat.number)
        self.cpus = cpus_of(settings, seat)
        device, spin = device_of(settings, seat.place), may_spin(settings, len(seat.neighbours))
        # Sizing counts the shards on the first card of those that it is given.
        first = seat.place % len(cards(settings.device)) if device.type == "cuda" else 0
        local = [shard_of(settings, config, number) for number in seat.neighbours[first:]]
        with pinned(self.cpus):
            ops = make_backend(settings, device, spin)
            room = plan_capacity(settings, config, ops, local)
            self.capacity, links = crew.agree(settings, config, room), Links()
            if site := crew.site(settings):
                links = crew.watch.race(partial(connect, settings, seat.number, site, device, spin))
                crew.watch.on_error(partial(_abort, links))
        self._nccl = NcclMonitor(links.nccl_groups, crew.watch)
        try:
            stored = checkpoint.tensors_for(settings.dtype, settings.quantize)
            with pinned(self.cpus), loading_bar(stored, self.shard, seat.number == 0) as tensors:
                self.rank = Rank(self.shard, tensors, ops, links, self.capacity)
            crew.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def adopt_thread(self) -> None:
        """Make the calling thread the one that runs this rank."""
        if self.cpus:
            os.sched_setaffinity(0, self.cpus)
        if self.settings.backend == "torch" and self.settings.device == "cpu":
            # The count belongs to a thread, but the last one set is also that of new threads.
            default = torch.get_num_threads()
            torch.set_num_threads(self.settings.threads or 1)
            restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
            restorer.start()
            restorer.join()

    def close(self) -> None:
        """Free the weights, KV memory and CUDA graphs, and then NCCL."""
        if hasattr(self, "rank"):
            model = weakref.ref(self.rank.model)
            del self.rank
            if model():  # held by a cycle, such as an error's traceback
                gc.collect()
        self._nccl.close()


def _settle_together(asked: Settings, config: GPT3Config, crew: Crew) -> Settings:
    """`auto` keeps Triton only if it passes on every host, whose first rank tests for the rest."""
    seat = crew.seat
    settings = settle(asked, config, len(seat.neighbours))
    on_trial, failure = asked.backend == "auto" and settings.backend == "triton", None
    if on_trial and seat.place == 0:
        from gpt3dist.runtime.self_test import triton_failure

        placed = [
            (shard_of(settings, config, number), device_of(settings, place))
            for place, number in enumerate(seat.neighbours)
        ]
        failure = triton_failure(settings, placed)
    failures = crew.gather(failure)
    if on_trial and any(failures):
        rank = next(rank for rank, failure in enumerate(failures) if failure)
        where = f"on rank {rank}, " if len(failures) > 1 else ""
        log.warning(
            "gpt3dist is on the slower torch back end instead of Triton: %s%s",
            where,
            failures[rank],
        )
        return dataclasses.replace(settings, backend="torch")
    return settings


def _abort(links: Links, error: Exception) -> None:
    for abort in links.aborts:
        abort()
