"""Rotary position embeddings as a table with one entry a position."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    dims: int  # leading channels of a head that rotate
    theta: float = 10000.0
    interleaved: bool = False


def rope_table(rope: RopeConfig, positions: range) -> Tensor:
    """[positions, 2, pairs] in fp32: cosines, then sines."""
    exponents = np.arange(0, rope.dims, 2, dtype=np.float32) / np.float32(rope.dims)
    angles = np.array(positions, np.float32)[:, None] * (1 / np.float32(rope.theta) ** exponents)
    return torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)], 1))
