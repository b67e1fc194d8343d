"""`random:PRESET`: seeded random weights in published shapes."""

import dataclasses
import functools
import zlib
from typing import Any

import numpy as np

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.families import config_from_hf
from gpt3dist.checkpoint.hf_rope import llama3_scaling
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.model.layout import canonical_tensors
from gpt3dist.text import byte_tokenizer

# Every tensor is a view of one pool: its rows are overlapping windows, a few values apart.
# Shifted copies of noise are as good as independent, and nothing has to be generated or copied.
_ROW_STEP = 7
_STARTS = 1 << 19
_END_OF_TEXT = 256  # in the byte tokenizer


def _gpt3(layers: int, hidden: int, heads: int, dtype: str = "bfloat16") -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_layer": layers,
        "n_embd": hidden,
        "n_head": heads,
        "n_positions": 2048,
        "dtype": dtype,
    }


def _llama(layers: int, hidden: int, heads: int, ffn: int, factor: float) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "intermediate_size": ffn,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": llama3_scaling(factor),
        "dtype": "bfloat16",
    }


# In the terms of a Hugging Face config.json, so a key that is left out has its family's default.
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _gpt3(2, 64, 4, "float32") | {"vocab_size": 257, "n_positions": 1024},
    "gpt3-125m": _gpt3(12, 768, 12, "float32"),
    "gpt3-350m": _gpt3(24, 1024, 16),
    "gpt3-760m": _gpt3(24, 1536, 16),
    "gpt3-1.3b": _gpt3(24, 2048, 16),  # the paper's 24 heads of 128 do not make 2048
    "gpt3-2.7b": _gpt3(32, 2560, 32),
    "gpt3-6.7b": _gpt3(32, 4096, 32),
    "gpt3-13b": _gpt3(40, 5120, 40),  # likewise its width of 5140
    "gpt3-175b": _gpt3(96, 12288, 96),
    "llama-1b": _llama(16, 2048, 32, 8192, 32.0) | {"tie_word_embeddings": True},
    "llama-8b": _llama(32, 4096, 32, 14336, 8.0),
    "llama-70b": _llama(80, 8192, 64, 28672, 8.0),
    "qwen3-1.7b": {
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "intermediate_size": 6144,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000.0,
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "head_dim": 128,
        "intermediate_size": 6144,
        "norm_topk_prob": True,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000.0,
        "dtype": "bfloat16",
    },
    "mixtral-8x7b": {
        "model_type": "mixtral",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "intermediate_size": 14336,
        "vocab_size": 32000,
        "max_position_embeddings": 32768,
        "dtype": "bfloat16",
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "vocab_size": 201088,
        "dtype": "bfloat16",
    },
}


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
