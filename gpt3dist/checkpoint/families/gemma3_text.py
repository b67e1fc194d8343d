"""Gemma 3: Gemma 2 with QK-norm, and another RoPE base in the layers that have a window."""

from typing import Any

from gpt3dist.checkpoint.families import Fields, Settings, gemma2, read_periodic_windows
from gpt3dist.checkpoint.hf_rope import full_attention_rope, read_window_rope, write_window_rope
from gpt3dist.model.config import GPT3Config


def _read(settings: Settings, fields: Fields) -> Fields:
    windows = read_periodic_windows(settings, fields, settings["sliding_window_pattern"])
    return windows | read_window_rope(settings, fields | windows, settings["rope_local_base_freq"])


def _write(config: GPT3Config) -> dict[str, Any]:
    local = config.window_rope or config.rope
    return write_window_rope(config) | ({"rope_local_base_freq": local.base} if local else {})


FAMILY = gemma2.BASE.extended(
    architecture="Gemma3ForCausalLM",
    fixed={"qk_norm": True},
    defaults={
        # The `text_config` of a published gemma3 folder leaves out whatever has its default.
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window_pattern": 6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    },
    prepare=full_attention_rope,
    read=_read,
    write=_write,
    harmless={"_sliding_window_pattern"},
    refused={"attn_logit_softcapping": None},  # transformers accepts it and never applies it
)
