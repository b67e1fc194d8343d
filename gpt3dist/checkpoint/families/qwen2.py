"""Qwen2: LLaMA with biases on Q, K and V, and optionally a sliding window in the later layers."""

from typing import Any

from gpt3dist.checkpoint.families import Fields, Settings, llama, read_windows, write_windows
from gpt3dist.model.config import GPT3Config


def _read(settings: Settings, fields: Fields) -> Fields:
    window = settings["use_sliding_window"] and settings["sliding_window"]
    types, first = settings["layer_types"], settings["max_window_layers"]
    return read_windows(window, types, fields["num_layers"], first)


def _write(config: GPT3Config) -> dict[str, Any]:
    switch = {"use_sliding_window": True, "max_window_layers": 0} if config.sliding_windows else {}
    return write_windows(config) | switch


FAMILY = llama.BASE.extended(
    architecture="Qwen2ForCausalLM",
    fixed={"qkv_bias": True},
    defaults={
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "layer_types": None,
    },
    read=_read,
    write=_write,
)
