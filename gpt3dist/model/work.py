"""How many weights a step reads, which with experts depends on its rows."""

from gpt3dist.model.config import GPT3Config
from gpt3dist.model.layout import Shard


class StepWeights:
    """Counts elements of the whole model's linear layers, without the head."""

    def __init__(self, config: GPT3Config) -> None:
        whole, self._experts = Shard(config), config.experts
        self._always = self._each_expert = 0  # the second: one routed expert of every layer
        for module in whole.modules.values():
            if module.experts > 1:
                self._each_expert += whole.elements(module) // module.experts
            elif module.linear or module.kind == "router":
                self._always += whole.elements(module)
        self.head = config.vocab_size * len(whole.span("embedding"))

    def read(self, rows: int) -> float:
        """By a step, in which each chosen expert counts once. `read(1)` is what a row multiplies.

        Rows are taken to choose independently and evenly; similar rows share more experts.
        """
        chosen = self._experts.expected_chosen(rows) if self._experts else 0
        return self._always + chosen * self._each_expert

    def read_with_head(self, rows: int) -> float:
        return self.read(rows) + self.head
