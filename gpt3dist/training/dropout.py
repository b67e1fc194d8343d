"""Dropout masks that depend on what they cover, never on which rank holds it.

Ranks therefore share the mask of a tensor that they all hold, and draw separate masks for their
own heads. A recomputed layer gets the masks that it had, and no generator state is saved.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpt3dist.ops.interface import Group
from gpt3dist.parallel.mappings import exchange


def shared_seed(group: Group, device: torch.device) -> int:
    """Rank 0's next draw from torch's generator, so that `torch.manual_seed` governs dropout."""
    return exchange(int(torch.randint(2**62, ())), group, device)[0]


class RandomStream:
    """The masks of one block in one forward pass, in the order of their use. True keeps."""

    def __init__(self, seed: int, block: int, device: torch.device) -> None:
        self._seed, self._block, self._device, self._draws = seed, block, device, 0

    def shared(self, shape: Sequence[int], probability: float) -> Tensor:
        return self.separate(range(1), shape, probability)[0]

    def separate(self, heads: range, shape: Sequence[int], probability: float) -> Tensor:
        """[heads, *shape]. `heads` are numbered as in the whole model."""
        self._draws += 1
        masks = torch.empty(len(heads), *shape, dtype=torch.bool, device=self._device)
        generator = torch.Generator(self._device)
        for mask, head in zip(masks, heads, strict=True):
            key = np.random.SeedSequence(self._seed, spawn_key=(self._block, self._draws, head))
            generator.manual_seed(int(key.generate_state(1, np.uint64)[0]))
            mask.bernoulli_(1 - probability, generator=generator)
        return masks
