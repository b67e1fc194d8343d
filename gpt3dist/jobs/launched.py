"""Replicas under torchrun: each run of tp * pp ranks is one, and rank 0 deals them the rows.

Messages are JSON, so that nothing which crosses the network can run code.
"""

import json
import threading
from typing import TYPE_CHECKING, Any, NoReturn

from gpt3dist.errors import EngineError
from gpt3dist.generation.options import check_options
from gpt3dist.generator import Generator
from gpt3dist.jobs.replica import Deliver, LocalReplica
from gpt3dist.jobs.source import Row
from gpt3dist.jobs.task import Answer, Task

if TYPE_CHECKING:
    from gpt3dist.runtime.cluster.hub import Hub


def join_launch(engine: dict[str, Any], dp: int) -> tuple[Generator, "Hub"]:
    """Returns on the first rank of each replica."""
    from gpt3dist.runtime.cluster import torchrun

    with torchrun.replicated(dp):
        return Generator(**engine), torchrun.joined_hub()


def serve_rows(engine: dict[str, Any], dp: int) -> NoReturn:
    """The life of every rank but 0. The process exits when the job ends, however it ends."""
    generator, hub = join_launch(engine, dp)

    def deliver(message: Any) -> None:
        if isinstance(message, Exception):
            hub.blame(message)
        else:
            hub.tell(_encoded([(x.number, x.line.decode(), x.failed, x.tokens) for x in message]))

    fields = json.loads(hub.hear(0))
    task = Task(**fields | {"options": check_options(fields["options"])})
    replica = LocalReplica(generator, task, deliver)
    while True:
        replica.send([Row(*row) for row in json.loads(hub.hear(0))])


def _encoded(message: Any) -> bytes:
    return json.dumps(message, default=dict).encode()


class LaunchedReplica:
    """The replica whose first rank is `rank`, as rank 0 sees it."""

    def __init__(self, hub: "Hub", rank: int, task: Task, deliver: Deliver) -> None:
        self._hub, self._rank, self._deliver = hub, rank, deliver
        hub.tell(_encoded(vars(task)), rank)
        threading.Thread(target=self._listen, name="gpt3dist-replica", daemon=True).start()

    def send(self, rows: list[Row]) -> None:
        self._hub.tell(_encoded(rows), self._rank)

    def close(self) -> None:
        """It ends with rank 0's Generator."""

    def _listen(self) -> None:
        try:
            while True:
                answers = json.loads(self._hub.hear(self._rank))
                self._deliver([Answer(n, line.encode(), *rest) for n, line, *rest in answers])
        except Exception as error:
            self._deliver(EngineError(str(error)))
