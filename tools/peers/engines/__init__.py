"""One module for each engine. They run in the engine's own environment, without gpt3dist.

A module has `Engine(model, precision, threads, variant)`, whose `run(job)` returns the new
tokens of each sequence, and `convert(source, precision, out)` if it cannot read a checkpoint.
"""

from dataclasses import dataclass
from typing import Any


class Unsupported(Exception):
    """The engine does not offer this precision or kind of work."""


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]
    options: dict[str, Any]  # gpt3dist's. Peers sample only where `samples` is above 1

    @property
    def new_tokens(self) -> int:
        return self.options["max_new_tokens"]

    @property
    def samples(self) -> int:
        return self.options.get("n", 1)

    @property
    def beam_width(self) -> int:
        return self.options.get("beam_width", 1)

    def left_padded(self) -> tuple[list[list[int]], list[list[int]]]:
        """Token ids and their attention mask."""
        longest = max(map(len, self.prompts))
        ids = [[0] * (longest - len(prompt)) + prompt for prompt in self.prompts]
        return ids, [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in self.prompts]
