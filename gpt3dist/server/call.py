"""What the routes have in common: a checked request, and the work that it asks for."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpt3dist.arguments import Kind
from gpt3dist.generation.records import Completion, Score
from gpt3dist.server.model import ServedModel


def read(body: Mapping[str, Any], name: str, kind: Kind, default: Any = None) -> Any:
    return kind.check(name, body[name]) if name in body else default


@dataclass
class Work:
    prompts: list[list[int]]
    options: dict[str, Any]  # checked
    new_tokens: int  # at most, for each sequence; 0 if nothing is to be generated
    score: bool  # whether the prompts' own log-probabilities are wanted
    open_ended: bool = False  # `new_tokens` is what there is room for, not what was asked for

    def reply_tokens(self, context: int) -> int:
        """At worst."""
        options = self.options
        tokens = sum(min(len(prompt) + self.new_tokens, context) for prompt in self.prompts)
        return tokens * options.get("n", 1) * (1 + options.get("top_logprobs", 0))


class Call(ABC):
    """A constructor checks the fields, and is quick enough for the event loop."""

    model: ServedModel
    prompts: list[Any]  # as sent
    options: dict[str, Any]
    may_log = True

    @property
    def width(self) -> int:
        return max(self.options.get("beam_width", 1), self.options.get("n", 1))

    @abstractmethod
    def prepare(self) -> Work:
        """Tokenize, which can be slow."""

    @abstractmethod
    def reply(
        self, work: Work, scores: list[Score], completions: list[Completion]
    ) -> dict[str, Any]: ...
