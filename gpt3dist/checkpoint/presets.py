"""Seeded random weights in published shapes."""

import dataclasses
import functools
import zlib

import numpy as np

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.families import config_from_hf
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.shapes import PRESETS
from gpt3dist.model.layout import canonical_tensors
from gpt3dist.text import byte_tokenizer

# Every tensor is a view of one pool: its rows are overlapping windows, a few values apart.
# Shifted copies of noise are as good as independent, and nothing has to be generated or copied.
_ROW_STEP = 7
_STARTS = 1 << 19
_END_OF_TEXT = 256  # in the byte tokenizer


def read_preset(name: str) -> Checkpoint:
    settings = PRESETS[name]
    config = dataclasses.replace(config_from_hf(settings), dtype=settings["dtype"])
    dtype, specs = np.dtype(config.dtype), canonical_tensors(config)
    length = _STARTS + (_ROW_STEP + 1) * max(max(spec.shape) for spec in specs.values())
    # 0.02 at GPT-2's width. Two layers need more before the context shows in their output.
    deviation = (1.6 if name == "tiny" else 0.55) * config.hidden_size**-0.5

    @functools.cache
    def pool() -> np.ndarray:
        noise = np.random.RandomState(0).standard_normal(length)  # this stream is frozen
        return lazy.bits((noise * deviation).astype(np.float32).astype(dtype))

    def tensor(key: str, shape: tuple[int, ...]) -> lazy.Lazy:
        start = zlib.crc32(key.encode()) % _STARTS * dtype.itemsize
        strides = (_ROW_STEP * dtype.itemsize, dtype.itemsize)[-len(shape) :]
        noise = lazy.Lazy(
            shape, dtype, lambda at: np.ndarray(shape, dtype, pool(), start, strides)[at]
        )
        return lazy.plus_one(noise, dtype) if key.endswith("norm.weight") else noise

    return Checkpoint(
        format="random",
        saved_layout="none: seeded weights, made as they are read",
        config=config,
        tensors={key: tensor(key, spec.shape) for key, spec in specs.items()},
        eos_ids=(_END_OF_TEXT,),
        tokenizer=functools.partial(byte_tokenizer, config.vocab_size),
    )
