"""The published shapes behind `random:PRESET`."""

from typing import Any

PRESET_PREFIX = "random:"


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


def llama3_scaling(factor: float) -> dict[str, Any]:
    """The RoPE scaling of LLaMA 3.1, of which checkpoints record at most the factor."""
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


# In the terms of a Hugging Face config.json.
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
}
