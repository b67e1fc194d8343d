"""The ranks of one model, among those that a launcher started on any number of hosts."""

import json
import os
import threading
from typing import Any

import numpy as np
import torch.distributed as dist

from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.generation.runner import Capacity
from gpt3dist.model.config import GPT3Config
from gpt3dist.runtime.cluster.hub import Hub
from gpt3dist.runtime.crew import Crew, Seat
from gpt3dist.runtime.host import memory_file
from gpt3dist.runtime.links import Site, has_own_cards
from gpt3dist.runtime.member import Member
from gpt3dist.runtime.settings import Settings
from gpt3dist.runtime.wire import Wire

_SAME = "tp", "pp", "dtype", "quantize", "backend"  # on every rank


class Team(Crew):
    """The hub's ranks are cut into runs of `ranks`, one for each replica."""

    _plans: Wire

    def __init__(self, hub: Hub, ranks: int, *, sits_alone: bool = False) -> None:
        """A rank that `sits_alone` has been given its own device, and plans for no neighbour."""
        here = [rank for rank, host in enumerate(hub.hosts) if host == hub.hosts[hub.rank]]
        here = [hub.rank] if sits_alone else here
        super().__init__(Seat(tuple(n % ranks for n in here), here.index(hub.rank)), hub.watch)
        self.hub, first = hub, hub.rank - self.seat.number
        self._own = slice(first, first + ranks)
        self._store = dist.PrefixStore(f"replica{first}", hub.store)
        self._memory = memory_file()
        self._offers: list[dict[str, Any]] = []

    def compare_checkpoints(self, settings: Settings, checkpoint: Checkpoint) -> None:
        """Ranks that opened the very same files, as on shared storage, need no comparison.

        Otherwise the first rank of each copy checksums all of it.
        """
        copies = self.hub.gather([checkpoint.files.version, settings.tokenizer])
        if all(copy == copies[0] for copy in copies):
            return
        content = None
        if copies.index(copies[self.hub.rank]) == self.hub.rank:
            abandoned = threading.Event()
            try:
                fingerprint = self.watch.race(lambda: checkpoint.fingerprint(abandoned))
            finally:
                abandoned.set()
            content = json.dumps([fingerprint, checkpoint.further_settings()], sort_keys=True)
        contents = self.hub.gather(content)
        for rank, content in enumerate(contents):
            if content not in (None, contents[0]):
                raise ValueError(
                    f"ranks 0 and {rank} differ in their model's weights, settings or tokenizer; "
                    "give every host the same checkpoint"
                )

    def gather(self, value: Any) -> list[Any]:
        return self.hub.gather(value)

    def agree(self, settings: Settings, config: GPT3Config, capacity: Capacity) -> Capacity:
        """No rank of any replica loads until all have measured their free memory."""
        model = {name: getattr(settings, name) for name in _SAME} | {"model": repr(config)}
        offers = self.hub.gather(
            {
                "model": model | {"kind of device": settings.device.partition(":")[0]},
                "capacity": vars(capacity),
                "pid": os.getpid(),
                "memory": f"/proc/{os.getpid()}/fd/{self._memory}",
                "own_cards": has_own_cards(settings, len(self.seat.neighbours)),
            }
        )
        for rank, offer in enumerate(offers):
            for name, value in offer["model"].items():
                if value != offers[0]["model"][name]:
                    raise ValueError(
                        f"ranks 0 and {rank} differ in their {name}; "
                        "give every host the same checkpoint, arguments and installation"
                    )
        self._offers = offers[self._own]
        self.pids = [offer["pid"] for offer in self._offers]
        return min((Capacity(**offer["capacity"]) for offer in offers), key=lambda c: c.pages)

    def site(self, settings: Settings) -> Site:
        first = self.seat.number - self.seat.number % settings.tp
        stage = slice(first, first + settings.tp)
        offers, one_host = self._offers[stage], len(set(self.hub.hosts[self._own][stage])) == 1
        memory = offers[0]["memory"] if one_host else None
        own_cards = all(offer["own_cards"] for offer in offers)
        return Site(lambda: self._store, self.hub.address, memory, own_cards)

    def wait_until_ready(self) -> None:
        self.hub.gather(None)
        store, size = dist.PrefixStore("plans", self._store), len(self.pids)
        self._plans = plans = self.watch.race(
            lambda: Wire(store, self.seat.number, size, self.hub.address, backlog=2 * size + 2)
        )
        self.watch.on_error(lambda error: plans.abort())
        self.watch.loading = False

    def send(self, message: np.ndarray, ranks: range) -> None:
        for rank in ranks:
            self._plans.send_bytes(message.tobytes(), rank)

    def serve(self, member: Member) -> None:
        """Run rank 0's plans until the hub's watch holds the reason to stop."""
        try:
            member.adopt_thread()
            while True:
                member.rank.obey(np.frombuffer(self._plans.receive_bytes(0), np.int32))
        except Exception as symptom:
            self.blame(symptom)

    def blame(self, symptom: Exception) -> Exception:
        return self.hub.blame(symptom)

    def stop(self) -> None:
        self.hub.part()

    def close(self) -> None:
        self.hub.close()
        vars(self).pop("_plans", None)
        os.close(self._memory)
