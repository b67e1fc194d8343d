"""ALiBi: attention with linear biases, in place of position embeddings."""

import numpy as np

from gpt3dist.model.layout import Shard
from gpt3dist.ops.interface import Alibi, Backend
from gpt3dist.ops.weight import BFLOAT16


def alibi_slopes(heads: int) -> np.ndarray:
    """A geometric series for the largest power of two, then every other slope of twice as many."""
    n = 1 << heads.bit_length() - 1
    exponents = np.concatenate([np.arange(1, n + 1), np.arange(heads - n) + 0.5])
    return np.exp2(-8 / n * exponents).astype(np.float32)


def shard_alibi(shard: Shard, ops: Backend) -> Alibi:
    config = shard.config
    slopes = alibi_slopes(config.num_attention_heads)[shard.slices(("head_count",))]
    if config.alibi_bfloat16:
        slopes = slopes.astype(BFLOAT16).astype(np.float32)
    return Alibi(ops.vector(slopes), config.alibi_scale, config.alibi_bfloat16)
