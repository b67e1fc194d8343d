"""Gemma 2: Gemma with norms on both sides of each sublayer, soft caps and alternating windows."""

from typing import Any

from gpt3dist.checkpoint.families import (
    Fields,
    Key,
    Settings,
    check_size,
    gemma,
    read_periodic_windows,
    write_layer_types,
)
from gpt3dist.model.config import GPT3Config

_CAPS = {"attention_softcap": "attn_logit_softcapping", "logit_softcap": "final_logit_softcapping"}


def _read(settings: Settings, _: Fields) -> Fields:
    check_size("query_pre_attn_scalar", settings["query_pre_attn_scalar"])
    caps = {name: settings[key] or 0.0 for name, key in _CAPS.items()}
    return caps | {"attention_scale": settings["query_pre_attn_scalar"] ** -0.5}


def _write(config: GPT3Config) -> dict[str, Any]:
    caps = {key: float(getattr(config, name)) or None for name, key in _CAPS.items()}
    scalar = round((config.attention_scale or config.head_size**-0.5) ** -2)
    return caps | write_layer_types(config) | {"query_pre_attn_scalar": scalar}


BASE = gemma.BASE.extended(
    architecture="Gemma2ForCausalLM",
    naming=gemma.BASE.naming.renamed(
        {
            "attention_output_norm": "post_attention_layernorm",
            "post_attention_norm": "pre_feedforward_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        }
    ),
    fixed={"residual": "sandwich_norm"},
    keys={"activation": Key("hidden_activation", "gelu_pytorch_tanh")},
    defaults={"num_key_value_heads": 4, "query_pre_attn_scalar": 256}
    | {"sliding_window": 4096, "layer_types": None}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    read=_read,
    write=_write,
)
FAMILY = BASE.extended(read=lambda settings, fields: read_periodic_windows(settings, fields, 2))
