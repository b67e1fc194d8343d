"""Everything that a Generator starts, and the order in which it is stopped."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from gpt3dist import checkpoint as checkpoints
from gpt3dist.errors import EngineError
from gpt3dist.generation.loop import Loop
from gpt3dist.generation.request import Request
from gpt3dist.generation.sampling_params import ModelFacts
from gpt3dist.runtime.crew import Crew
from gpt3dist.runtime.launcher import launched_ranks
from gpt3dist.runtime.local.followers import Followers
from gpt3dist.runtime.settings import Settings
from gpt3dist.runtime.watch import CLOSED, on_engine_thread, start_thread

if TYPE_CHECKING:
    from gpt3dist.checkpoint import Checkpoint
    from gpt3dist.runtime.hosted.mirror import Mirror


class Engine:
    loop: "Loop | Mirror"

    def __init__(
        self, settings: Settings, speculate: bool, crew: Crew, opener: Callable[[], "Checkpoint"]
    ) -> None:
        self.crew, self.speculate = crew, speculate
        self._owner, self._closed = os.getpid(), False
        with _closing_on_failure(crew):
            from gpt3dist.runtime.member import Member

            self.checkpoint = opener()
            crew.compare_checkpoints(settings, self.checkpoint)
            self.member = Member(settings, self.checkpoint, crew)
            self.checkpoint.files.check()
            self.facts = _facts(self.checkpoint)
            self.loop = self._start_loop()

    def submit(self, requests: list[Request]) -> None:
        if os.getpid() != self._owner:  # a fork has none of our threads, and would wait for ever
            raise EngineError(
                "a Generator does not survive a fork; call it from threads, or make one in each "
                "process"
            )
        self.loop.submit(requests)

    def close(self) -> None:
        if self._closed or os.getpid() != self._owner:  # a fork of the caller may be exiting
            return
        self._closed = True
        self.loop.stop(EngineError(CLOSED))
        # A callback or the garbage collector can bring one of our own threads here.
        if on_engine_thread():
            start_thread("closing", self._shut_down)
        else:
            self._shut_down()

    def _start_loop(self) -> "Loop | Mirror":
        from gpt3dist.runtime.leader import Leader

        loop = Loop(Leader(self.member, self.crew), self.speculate, self.member.adopt_thread)
        self.crew.watch.on_error(loop.stop)
        return loop

    def _shut_down(self) -> None:
        self.crew.stop()
        self.loop.join()
        self.member.close()
        self.crew.close()


def start_engine(settings: Settings, speculate: bool) -> Engine:
    """Under torchrun this returns on a model's first rank only; the others serve, then exit."""
    opener = partial(_open, settings)
    crew = Crew()
    if launched_ranks() > 1:
        from gpt3dist.runtime.cluster.torchrun import lead_or_serve

        crew = lead_or_serve(settings, opener)
    elif settings.ranks > 1:
        crew = Followers(settings)  # before torch is imported here, so both imports run at once
    return Engine(settings, speculate, crew, opener)


def _open(settings: Settings) -> "Checkpoint":
    return checkpoints.open_checkpoint(
        settings.model, tokenizer=settings.tokenizer, lora=settings.lora
    )


@contextlib.contextmanager
def _closing_on_failure(crew: Crew) -> Iterator[None]:
    try:
        try:
            yield
        except Exception as symptom:
            if (cause := crew.blame(symptom)) is symptom:
                raise
            raise cause from None
    except BaseException:
        crew.stop()
        crew.close()
        raise


def _facts(checkpoint: "Checkpoint") -> ModelFacts:
    config, tokenizer = checkpoint.config, checkpoint.load_tokenizer()
    eos_ids, bos_id = checkpoint.ends_and_begin()
    return ModelFacts(
        config.vocab_size, config.max_positions, eos_ids, bos_id, checkpoint.generation, tokenizer
    )
