"""GLM-4.5: sigmoid-routed experts in groups, a shared expert, dense first layers, partial RoPE."""

from typing import Any

from gpt3dist.checkpoint import hf_experts
from gpt3dist.checkpoint.families import Fields, Key, Settings, check_size, llama
from gpt3dist.model.config import GPT3Config

_KEYS = ("n_routed_experts", "moe_intermediate_size")
_ROUTING = {"renormalize": "norm_topk_prob", "scale": "routed_scaling_factor"}
_ROUTING |= {"groups": "n_group", "top_groups": "topk_group"}


def _read(settings: Settings, fields: Fields) -> Fields:
    check_size("first_k_dense_replace", dense := settings["first_k_dense_replace"], least=0)
    check_size("n_shared_experts", settings["n_shared_experts"])
    return hf_experts.read_experts(
        settings,
        *_KEYS,
        **{name: settings[key] for name, key in _ROUTING.items()},
        scoring="sigmoid",
        choice_bias=True,
        shared_ffn_hidden_size=settings["moe_intermediate_size"] * settings["n_shared_experts"],
        dense_layers=tuple(range(min(dense, fields["num_layers"]))),
    )


def _write(config: GPT3Config) -> dict[str, Any]:
    if not (experts := config.experts):
        return {}
    return hf_experts.write_experts(config, *_KEYS, **_ROUTING) | {
        "routed_scaling_factor": float(experts.scale),
        "n_shared_experts": experts.shared_ffn_hidden_size // experts.ffn_hidden_size,
        "first_k_dense_replace": len(experts.dense_layers),
        "num_nextn_predict_layers": 0,
    }


_NAMING = hf_experts.per_expert(
    llama.BASE.naming,
    {f"mlp.shared.{part}": f"mlp.shared_experts.{part}_proj" for part in hf_experts.PROJECTIONS}
    | {"mlp.choice_bias.weight": "mlp.gate.e_score_correction_bias"},
)
FAMILY = llama.PARTIAL_ROPE.extended(
    architecture="Glm4MoeForCausalLM",
    naming=_NAMING,
    in_memory=hf_experts.fused(_NAMING),
    keys={"qkv_bias": Key("attention_bias", False), "qk_norm": Key("use_qk_norm", False)},
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
    | dict.fromkeys(("n_shared_experts", "n_group", "topk_group", "first_k_dense_replace"), 1)
    | {"norm_topk_prob": True, "routed_scaling_factor": 1.0},
    read=_read,
    write=_write,
    # The layer after the last one is for multi-token prediction.
    unused=lambda name, config: name.startswith(f"model.layers.{config.num_layers}."),
    harmless=hf_experts.ROUTER_TRAINING
    | {"num_local_experts", "num_mtp_layers", "num_nextn_predict_layers"},
)
