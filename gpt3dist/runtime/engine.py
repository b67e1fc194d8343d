"""Everything that a Generator starts, and the order in which it is stopped."""

import os
from typing import TYPE_CHECKING

from gpt3dist.errors import EngineError
from gpt3dist.generation.loop import Loop
from gpt3dist.generation.recipe import ModelFacts
from gpt3dist.runtime.processes import Followers
from gpt3dist.runtime.settings import Settings

if TYPE_CHECKING:
    from gpt3dist.checkpoint import Checkpoint


class Engine:
    def __init__(self, settings: Settings, speculate: bool) -> None:
        self._owner = os.getpid()
        # Started before torch is imported here, so that both imports run at once.
        self.followers = Followers(settings.ranks - 1) if settings.ranks > 1 else None
        try:
            from gpt3dist.checkpoint.opening import open_checkpoint
            from gpt3dist.runtime.leader import Leader

            self.checkpoint = open_checkpoint(
                settings.model, tokenizer=settings.tokenizer, lora=settings.lora
            )
            self.leader = Leader(settings, self.checkpoint, self.followers)
            self.facts = _facts(self.checkpoint)
            self.loop = Loop(self.leader, self.facts.max_positions, speculate)
            self.leader.on_error(self.loop.stop)
        except BaseException:
            if self.followers:
                self.followers.stop()
                self.followers.close()
            raise

    def close(self) -> None:
        if os.getpid() != self._owner:  # a fork of the caller is exiting
            return
        self.loop.stop(EngineError("the Generator is closed"))
        if self.followers:
            self.followers.stop()
        self.loop.join()
        if self.followers:
            self.followers.close()
        self.leader.close()


def _facts(checkpoint: "Checkpoint") -> ModelFacts:
    config, tokenizer = checkpoint.config, checkpoint.load_tokenizer()
    eos_ids, bos_id = checkpoint.eos_ids, checkpoint.bos_id
    if tokenizer and not eos_ids and tokenizer.eos_id is not None:
        eos_ids = (tokenizer.eos_id,)
    if tokenizer and bos_id is None:
        bos_id = tokenizer.bos_id
    return ModelFacts(
        config.vocab_size, config.max_positions, eos_ids, bos_id, checkpoint.generation, tokenizer
    )
