"""What the generation loop needs from the ranks."""

from dataclasses import dataclass
from typing import Protocol

from gpt3dist.generation.options import MAX_WIDTH
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.selection import Logits


@dataclass(frozen=True)
class Capacity:
    pages: int  # KV page ids are 0 to pages - 1
    page_bytes: int  # over all ranks
    batch: int  # sequences that make a full step; more would add latency but little speed
    prefill: int  # prompt tokens in one step
    depth: int = 1  # plans in flight at once: one for each pipeline stage

    @property
    def outputs(self) -> int:
        """The widest group fits beside a full batch."""
        return self.batch + MAX_WIDTH

    @property
    def rows(self) -> int:
        return self.outputs + self.prefill


class Runner(Protocol):
    """Used by one thread at a time. After a rank fails, every call raises its error."""

    capacity: Capacity
    exact: bool  # a row's bits do not depend on its batch, which speculation relies on
    queues: bool  # one stage, whose `finish` does not wait for the device and gives QueuedLogits
    draft_share: float  # the draft's size relative to the weights; 0 if there can be none

    def launch(self, plan: Plan) -> None:
        """Plans run in the order launched."""

    def finish(self) -> Logits:
        """The logits of the oldest plan in flight, valid until the next `launch` or `finish`."""

    def build_draft(self) -> bool:
        """Prepare for draft plans, with no plan in flight. False if memory is short."""
