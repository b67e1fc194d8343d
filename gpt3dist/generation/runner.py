"""What the generation loop needs from the ranks."""

from typing import Protocol

from gpt3dist.ops.interface import Limits
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.selection import Logits


class Runner(Protocol):
    """Used by one thread at a time. After a rank fails, every call raises its EngineError."""

    vocab_size: int
    limits: Limits
    pages: int  # KV page ids are 0 to pages - 1
    depth: int  # plans that may be in flight at once: one for each pipeline stage
    exact: bool  # a row's bits do not depend on its batch, which speculation relies on

    def launch(self, plan: Plan) -> None:
        """Plans run in the order launched."""

    def finish(self) -> Logits:
        """The logits of the oldest plan in flight, valid until the next `finish`."""

    def build_draft(self) -> bool:
        """Prepare for draft plans, with no plan in flight. False if they cannot pay or fit."""
