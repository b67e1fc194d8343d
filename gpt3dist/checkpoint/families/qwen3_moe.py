"""Qwen3-MoE: Qwen3 with softmax-routed experts in some or all layers, and one window for all."""

from typing import Any

from gpt3dist.checkpoint.families import Fields, Settings, check_size, llama, read_one_window
from gpt3dist.checkpoint.hf_experts import (
    ROUTER_TRAINING,
    fused,
    per_expert,
    read_experts,
    write_experts,
)
from gpt3dist.model.config import GPT3Config

_KEYS = ("num_experts", "moe_intermediate_size")


def read_sparse_layers(settings: Settings, fields: Fields, **more: Any) -> Fields:
    check_size("decoder_sparse_step", step := settings["decoder_sparse_step"])
    listed = settings["mlp_only_layers"] or ()
    dense = tuple(n for n in range(fields["num_layers"]) if n in listed or (n + 1) % step)
    renormalize = bool(settings["norm_topk_prob"])
    return read_experts(settings, *_KEYS, renormalize=renormalize, dense_layers=dense, **more)


def _write(config: GPT3Config) -> dict[str, Any]:
    window = max(config.sliding_windows, default=None)
    return write_experts(config, *_KEYS, renormalize="norm_topk_prob") | {
        "mlp_only_layers": list(config.experts.dense_layers) if config.experts else [],
        "use_sliding_window": bool(window),
        "sliding_window": window,
    }


BASE = llama.BASE.extended(
    naming=per_expert(llama.BASE.naming),
    in_memory=fused(per_expert(llama.BASE.naming)),
    defaults={"max_position_embeddings": 32768, "use_sliding_window": False, "sliding_window": 4096}
    | {"decoder_sparse_step": 1, "mlp_only_layers": None, "norm_topk_prob": False},
    write=_write,
    harmless={*ROUTER_TRAINING, "num_local_experts"},
)
FAMILY = BASE.extended(
    architecture="Qwen3MoeForCausalLM",
    fixed={"qk_norm": True},
    keys=llama.ATTENTION_BIAS,
    defaults={"num_key_value_heads": 4, "moe_intermediate_size": 768}
    | {"num_experts": 128, "num_experts_per_tok": 8},
    read=lambda settings, fields: (
        read_sparse_layers(settings, fields)
        | (read_one_window(settings, fields) if settings["use_sliding_window"] else {})
    ),
)
