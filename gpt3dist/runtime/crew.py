"""How a rank reaches the others of its model. Nothing here imports torch."""

import os
from typing import TYPE_CHECKING, Any, NamedTuple

from gpt3dist.errors import CheckpointError, EngineError
from gpt3dist.generation.runner import Capacity
from gpt3dist.runtime.settings import Settings
from gpt3dist.runtime.watch import CLOSED, Watch

if TYPE_CHECKING:
    from gpt3dist.checkpoint import Checkpoint
    from gpt3dist.model.config import GPT3Config
    from gpt3dist.runtime.links import Site


class Seat(NamedTuple):
    """Who shares this rank's host. With several replicas there, numbers repeat."""

    neighbours: tuple[int, ...]  # their numbers, this rank's included
    place: int  # of this rank among them

    @property
    def number(self) -> int:
        return self.neighbours[self.place]


class Crew:
    """This base is the crew of a model that is not split."""

    def __init__(self, seat: Seat | None = None, watch: Watch | None = None) -> None:
        self.seat, self.watch = seat or Seat((0,), 0), watch or Watch()
        self.pids = [os.getpid()]

    def compare_checkpoints(self, settings: Settings, checkpoint: "Checkpoint") -> None:
        """Every rank opens the files by itself; see to it that all have the same model."""

    def gather(self, value: Any) -> list[Any]:
        """The value of each process that sets itself up; one alone, if it starts the others."""
        return [value]

    def agree(self, settings: Settings, config: "GPT3Config", capacity: Capacity) -> Capacity:
        """The capacity that every rank will use, given what this host has room for."""
        return capacity

    def site(self, settings: Settings) -> "Site | None":
        """Where the ranks meet, once they have agreed."""
        return None

    def wait_until_ready(self) -> None:
        """Until every rank has loaded its shard."""

    def send(self, message: Any, ranks: range) -> None:
        """From rank 0."""

    def blame(self, symptom: Exception) -> Exception:
        """The cause of an error on this rank. If that is the error itself, the others stop."""
        return symptom

    def stop(self) -> None:
        """End the ranks, which also ends any wait for them."""
        self.watch.fail(EngineError(CLOSED))

    def close(self) -> None:
        """After `stop`, once no thread can be sending."""


def require_version(checkpoint: "Checkpoint", version: str) -> None:
    """`version` is that of the files which the first process on this host opened."""
    if checkpoint.files.version != version:
        raise CheckpointError(
            "the model's files were replaced while its processes were loading them; start again"
        )
