"""OLMoE: LLaMA with softmax-routed experts, and a norm on Q and on K across all heads."""

from typing import Any

from gpt3dist.checkpoint.families import Fields, Settings, llama
from gpt3dist.checkpoint.hf_experts import (
    ROUTER_TRAINING,
    fused,
    per_expert,
    read_experts,
    write_experts,
)
from gpt3dist.model.config import GPT3Config

_KEYS = ("num_experts", "intermediate_size")


def _read(settings: Settings, _: Fields) -> Fields:
    experts = read_experts(settings, *_KEYS, renormalize=bool(settings["norm_topk_prob"]))
    return experts | {"clip_qkv": settings["clip_qkv"] or 0.0}


def _write(config: GPT3Config) -> dict[str, Any]:
    experts = write_experts(config, *_KEYS, renormalize="norm_topk_prob")
    return experts | {"clip_qkv": float(config.clip_qkv) or None}


FAMILY = llama.BASE.extended(
    architecture="OlmoeForCausalLM",
    naming=per_expert(llama.BASE.naming),
    in_memory=fused(per_expert(llama.BASE.naming)),
    fixed={"qk_norm_across_heads": True},
    keys=llama.ATTENTION_BIAS,
    defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "clip_qkv": None}
    | {"num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": False},
    read=_read,
    write=_write,
    harmless={*ROUTER_TRAINING, "num_local_experts"},
    refused={"sliding_window": None},  # only some of transformers' attention kernels apply it
)
