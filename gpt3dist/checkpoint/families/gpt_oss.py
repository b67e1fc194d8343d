"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and alternating windows."""

from typing import Any

from gpt3dist.checkpoint.families import (
    Fields,
    Settings,
    llama,
    read_periodic_windows,
    write_layer_types,
)
from gpt3dist.checkpoint.hf_experts import ROUTER_TRAINING, fused, read_experts, write_experts
from gpt3dist.model.config import GPT3Config

_KEYS = ("num_local_experts", "intermediate_size")
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
_YARN |= {"original_max_position_embeddings": 4096}


def _read(settings: Settings, fields: Fields) -> Fields:
    experts = read_experts(settings, *_KEYS, router_bias=True)
    return experts | read_periodic_windows(settings, fields, 2)


def _write(config: GPT3Config) -> dict[str, Any]:
    plain = {"rope_scaling": {"rope_type": "default"}}  # its absence would mean YaRN
    unscaled = config.rope and config.rope.kind in ("default", "ntk")
    return write_experts(config, *_KEYS) | write_layer_types(config) | (plain if unscaled else {})


FAMILY = llama.BASE.without("activation").extended(
    architecture="GptOssForCausalLM",
    naming=fused(
        llama.BASE.naming.renamed(
            {"mlp.router": "mlp.router", "attention.sinks.weight": "self_attn.sinks"}
        ),
        experts_by_column=True,
    ),
    fixed={"attention_sinks": True, "mlp_bias": True},
    keys=llama.ATTENTION_BIAS,
    activations={"silu": "clamped_swiglu"},
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
    }
    | {"max_position_embeddings": 131072, "rope_theta": 150000.0}
    | {"sliding_window": 128, "layer_types": None}
    | {"num_local_experts": 128, "num_experts_per_tok": 4},
    prepare=lambda given: {**given, "rope_parameters": given.get("rope_parameters") or _YARN},
    read=_read,
    write=_write,
    harmless={*ROUTER_TRAINING, "num_experts", "hidden_act"},
    refused={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
)
