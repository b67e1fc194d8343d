"""The sizes that all ranks agree on before they load the model."""

from dataclasses import dataclass

from gpt3dist.generation.options import MAX_WIDTH


@dataclass(frozen=True)
class Capacity:
    pages: int  # KV page ids are 0 to pages - 1
    page_bytes: int  # over all ranks
    batch: int  # sequences that make a full step; more would add latency but little speed
    prefill: int  # prompt tokens in one step
    depth: int = 1  # steps in flight at once: one for each pipeline stage

    @property
    def outputs(self) -> int:
        """The most rows with logits in a step: the widest group fits beside a full batch."""
        return self.batch + MAX_WIDTH

    @property
    def rows(self) -> int:
        return self.outputs + self.prefill
