"""One rank: its shard of the model, and the messages that it obeys."""

from collections.abc import Mapping
from enum import IntEnum
from functools import partial

import numpy as np
import torch

from gpt3dist.generation.runner import Capacity
from gpt3dist.model.gpt3 import GPT3Model
from gpt3dist.model.inference import InferenceParams
from gpt3dist.model.layout import Shard, StoredTensor
from gpt3dist.ops.interface import Backend, Limits
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.selection import Logits
from gpt3dist.runtime.host import release_heap
from gpt3dist.runtime.links import Links

MEMORY_ERRORS = torch.OutOfMemoryError, MemoryError  # of a step's activations, on a GPU or a CPU


class Command(IntEnum):
    """A message is int32s: a plan, whose first word is 0 or 1, or one of these."""

    BUILD_DRAFT = 2

    @property
    def message(self) -> np.ndarray:
        return np.array([self], np.int32)


class Rank:
    def __init__(
        self,
        shard: Shard,
        tensors: Mapping[str, StoredTensor],
        ops: Backend,
        links: Links,
        capacity: Capacity,
    ) -> None:
        self._device = ops.device
        self._use_device()
        self.model = GPT3Model(shard, tensors, ops, links.group, capacity.rows)
        memory = InferenceParams(shard, ops, capacity.pages).kv_memory
        limits = Limits(capacity.rows, capacity.outputs, shard.config.max_positions)
        step = partial(self.model.step, receive=links.receive, send=links.send)
        self.program = ops.compile(step, memory, limits)
        release_heap()  # loading leaves about 12 MB in every rank

    def obey(self, message: np.ndarray) -> Logits | None:
        self._use_device()
        if message.item(0) == Command.BUILD_DRAFT:
            self.program.build_draft()
            return None
        plan = Plan(message)
        if self.model.rope_table:
            self.model.rope_table.prepare(plan)
        return self.program.run(plan)

    def _use_device(self) -> None:
        """The current GPU is a property of the thread."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
