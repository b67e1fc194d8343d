"""The KV cache of decoding by hand."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpt3dist.model.layout import Shard
from gpt3dist.ops.interface import Backend
from gpt3dist.ops.plan import PAGE_TOKENS, pages_for


class InferenceParams:
    """One rank's KV cache for `forward`: an equal number of pages for each sequence.

    `forward` adds the tokens that it writes to `sequence_len_offset`. Lower that to take tokens
    back, or set it to 0 to start again.
    """

    def __init__(self, shard: Shard, ops: Backend, pages: int, max_batch_size: int) -> None:
        self.pages, self.max_batch_size = pages, max_batch_size
        self.kv_memory = ops.kv_memory(shard.kv_shape, pages)
        self.sequence_len_offset = 0
        self._filled = 0, 0  # sequences and tokens

    @property
    def max_sequence_length(self) -> int:
        return self.pages // self.max_batch_size * PAGE_TOKENS

    def swap_key_value_dict(self, batch_idx: Tensor | Sequence[int]) -> None:
        """Continue with these of the sequences, in this order and with repeats, as beams do."""
        index = torch.as_tensor(batch_idx, device=self.kv_memory.device)
        sequences, tokens = self._filled
        if not 0 < len(index) <= self.max_batch_size or index.min() < 0 or index.max() >= sequences:
            raise ValueError(
                f"batch_idx must be 1 to {self.max_batch_size} indices of the {sequences} "
                f"cached sequences, not {index.tolist()}"
            )
        used = self._by_sequence()[:, :, : pages_for(tokens)]
        used[:, : len(index)] = used[:, index]
        self._filled = len(index), tokens

    def room(self, sequences: int, tokens: int) -> Tensor:
        """The memory of the first `sequences`, each of which is about to grow by `tokens`."""
        past = self.sequence_len_offset
        if sequences > self.max_batch_size or past + tokens > self.max_sequence_length:
            raise ValueError(
                f"{sequences} sequences of {past + tokens} tokens do not fit inference_params, "
                f"which has room for {self.max_batch_size} of {self.max_sequence_length}"
            )
        if past and (sequences > self._filled[0] or not 0 < past <= self._filled[1]):
            raise ValueError(
                f"cannot continue {sequences} sequences from sequence_len_offset {past}: "
                f"inference_params holds {self._filled[0]} of {self._filled[1]} tokens "
                "(forward advances the offset by itself)"
            )
        return self._by_sequence()[:, :sequences]

    def advance(self, sequences: int, tokens: int) -> None:
        self.sequence_len_offset += tokens
        self._filled = sequences, self.sequence_len_offset

    def _by_sequence(self) -> Tensor:
        return self.kv_memory.unflatten(1, (self.max_batch_size, self.pages // self.max_batch_size))
