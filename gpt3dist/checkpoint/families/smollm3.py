"""SmolLM3: LLaMA without RoPE in every fourth layer. Those layers may have a window."""

from typing import Any

from gpt3dist.checkpoint.families import (
    Fields,
    Settings,
    check_size,
    layer_types,
    llama,
    read_windows,
    write_layer_types,
)
from gpt3dist.errors import unsupported
from gpt3dist.model.config import GPT3Config


def _read(settings: Settings, fields: Fields) -> Fields:
    layers, rotates = fields["num_layers"], settings["no_rope_layers"]  # 1 means RoPE
    if rotates is None:
        check_size("no_rope_layer_interval", interval := settings["no_rope_layer_interval"])
        rotates = [(n + 1) % interval > 0 for n in range(layers)]
    if len(rotates) < layers or set(rotates) - {0, 1}:
        raise unsupported("no_rope_layers", rotates)
    plain = tuple(n for n in range(layers) if not rotates[n])
    usual = layer_types(settings["use_sliding_window"] and n in plain for n in range(layers))
    windows = read_windows(settings["sliding_window"], settings["layer_types"] or usual, layers)
    return windows | {"layers_without_rope": plain}


def _write(config: GPT3Config) -> dict[str, Any]:
    rotates = [int(n not in config.layers_without_rope) for n in range(config.num_layers)]
    settings = {"no_rope_layers": rotates, "use_sliding_window": bool(config.sliding_windows)}
    # The default padding id is beyond a smaller vocabulary.
    return settings | write_layer_types(config) | {"pad_token_id": None}


FAMILY = llama.FAMILY.extended(
    architecture="SmolLM3ForCausalLM",
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        **dict.fromkeys(("no_rope_layers", "sliding_window", "layer_types")),
    },
    read=_read,
    write=_write,
)
