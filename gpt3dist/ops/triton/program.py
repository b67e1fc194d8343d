"""Running plans: decode steps replay a graph for their bucket, and the rest run eagerly."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from gpt3dist.ops.interface import Group, Limits
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.triton.batch import DeviceBatch, Step, lay_out, most_words, pad
from gpt3dist.ops.triton.graphs import GraphRecorder, Replay, record_on_cpu
from gpt3dist.ops.triton.kv import copy_pages
from gpt3dist.ops.triton.relay import fill_in
from gpt3dist.ops.triton.selection import TritonLogits
from gpt3dist.ops.triton.transfer import upload, word_offsets

GRAPH_ROWS = 512  # graphs save launch time, which matters less the larger a step is
_BUCKET_STEP = 32


def bucket(rows: int) -> int:
    """Powers of two, then multiples of 32."""
    return min(triton.next_power_of_2(rows), triton.cdiv(rows, _BUCKET_STEP) * _BUCKET_STEP)


class GraphProgram:
    """`run` queues work and returns. It waits only to capture, when a bucket is first used."""

    def __init__(
        self,
        forward: Callable[[DeviceBatch], Tensor | None],
        kv_memory: Tensor,
        limits: Limits,
        capturable: Callable[[], bool],
        group: Callable[[], Group],
    ) -> None:
        """`capturable` and `group` are asked only after `forward` has run once."""
        self._forward, self._kv_memory, self._capturable = forward, kv_memory, capturable
        self._group = group
        self._relayed: list[Tensor] = []  # by the last step, on the one rank that chooses
        device, self._rows = kv_memory.device, bucket(min(limits.outputs, GRAPH_ROWS))
        words = most_words(self._rows, limits.positions)
        self._inputs = torch.empty(words, dtype=torch.int32, device=device)
        self._logits: Tensor | None = None  # where every graph leaves its result
        self._record = GraphRecorder(device) if device.type == "cuda" else record_on_cpu
        self.graphs: dict[tuple[int, int], Replay] = {}  # by padded rows and shared tiles

    @torch.no_grad()
    def run(self, plan: Plan) -> TritonLogits | None:
        step = lay_out(plan)
        with torch.cuda.device_of(self._kv_memory):
            relayed = self._take_relayed(plan.relayed_words)
            logits = self._replay(step, relayed)
            if logits is None:
                logits = self._eager(step, relayed)
        return None if logits is None else TritonLogits(logits, self._relayed)

    def draft_bytes(self) -> int:
        return 0

    def build_draft(self) -> None:
        raise ValueError("the triton back end has no draft weights")

    def _eager(self, step: Step[np.ndarray], relayed: Tensor | None) -> Tensor | None:
        logits = self._forward(self._start(step, relayed, None))
        if self._logits is None and logits is not None and self._capturable():
            self._logits = logits.new_empty(self._rows, logits.shape[1])
        return logits

    def _replay(self, step: Step[np.ndarray], relayed: Tensor | None) -> Tensor | None:
        """None if the step must run eagerly."""
        rows, tiles = len(step.tokens), len(step.shared)
        if self._logits is None or not rows == len(step.decode) == len(step.outputs) <= self._rows:
            return None
        key = bucket(rows), tiles and triton.next_power_of_2(tiles)
        step = pad(step, *key, spare_page=self._kv_memory.shape[1] - 1)
        if word_offsets(step)[-1] > len(self._inputs):
            return None
        batch = self._start(step, relayed, self._inputs)
        if key not in self.graphs:
            self.graphs[key] = self._record(partial(self._fill, self._logits, batch))
        self.graphs[key]()
        return self._logits[:rows]

    def _fill(self, target: Tensor, batch: DeviceBatch) -> None:
        # Freed at once, this leaves one block in the graphs' pool that all buckets can divide.
        # Otherwise each larger bucket would add its own.
        target.new_empty(2 * target.numel())
        logits = self._forward(batch)
        assert logits is not None
        target[: len(logits)].copy_(logits)

    def _start(
        self, step: Step[np.ndarray], relayed: Tensor | None, buffer: Tensor | None
    ) -> DeviceBatch:
        """Pages are copied for all layers first, which leaves a step that can be run twice."""
        batch = DeviceBatch(upload(step, self._kv_memory.device, buffer), self._kv_memory)
        if relayed is not None:
            for words in batch.tokens, batch.step.pages, batch.step.copies:
                fill_in(words, relayed)
        copy_pages(self._kv_memory, batch.step.copies)
        return batch

    def _take_relayed(self, count: int) -> Tensor | None:
        """The last step's first `count` words. Other ranks get them from a sum."""
        parts, self._relayed = self._relayed, []
        if not count:
            return None
        if parts:
            words = parts[0] if len(parts) == 1 else torch.cat(parts)
        else:
            words = self._inputs.new_zeros(count)
        if (group := self._group()).size > 1:
            total = words[:count].double()
            group.all_reduce(total)
            return total.int()
        return words
