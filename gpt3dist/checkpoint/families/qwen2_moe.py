"""Qwen2-MoE: Qwen2 with softmax-routed experts, and a shared expert behind a sigmoid gate."""

from typing import Any

from gpt3dist.checkpoint.families import (
    Fields,
    Key,
    Settings,
    layer_types,
    qwen3_moe,
    read_windows,
    write_layer_types,
)
from gpt3dist.checkpoint.hf_experts import PROJECTIONS, fused
from gpt3dist.model.config import GPT3Config

_SHARED = "shared_expert_intermediate_size"


def _read(settings: Settings, fields: Fields) -> Fields:
    layers, window = (
        fields["num_layers"],
        settings["use_sliding_window"] and settings["sliding_window"],
    )
    usual = layer_types(n % 2 == 0 and n < settings["max_window_layers"] for n in range(layers))
    shared = {"shared_ffn_hidden_size": settings[_SHARED], "shared_gate": True}
    windows = read_windows(window, settings["layer_types"] or usual, layers)
    return windows | qwen3_moe.read_sparse_layers(settings, fields, **shared)


def _write(config: GPT3Config) -> dict[str, Any]:
    shared = {_SHARED: config.experts.shared_ffn_hidden_size} if config.experts else {}
    return write_layer_types(config) | shared


_NAMING = qwen3_moe.BASE.naming.renamed(
    {f"mlp.shared.{part}": f"mlp.shared_expert.{part}_proj" for part in PROJECTIONS}
    | {"mlp.shared_gate": "mlp.shared_expert_gate"}
)
FAMILY = qwen3_moe.BASE.extended(
    architecture="Qwen2MoeForCausalLM",
    naming=_NAMING,
    in_memory=fused(_NAMING),
    keys={"qkv_bias": Key("qkv_bias", True)},
    defaults={"num_key_value_heads": 16, "max_window_layers": 28, "layer_types": None}
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408, _SHARED: 5632},
    read=_read,
    write=_write,
)
