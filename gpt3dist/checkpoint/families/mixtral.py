"""Mixtral: Mistral with softmax-routed experts in every layer."""

from gpt3dist.checkpoint.families import llama, read_one_window, write_one_window
from gpt3dist.checkpoint.hf_experts import (
    ROUTER_TRAINING,
    fused,
    per_expert,
    read_experts,
    write_experts,
)

_KEYS = ("num_local_experts", "intermediate_size")
_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
FAMILY = llama.BASE.extended(
    architecture="MixtralForCausalLM",
    naming=llama.BASE.naming.renamed(
        {
            f"mlp.experts.{{}}.{n}": f"block_sparse_moe.experts.{{}}.{w}"
            for n, w in _MATRICES.items()
        }
        | {"mlp.router": "block_sparse_moe.gate"}
    ),
    in_memory=fused(per_expert(llama.BASE.naming)),
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    read=lambda settings, fields: (
        read_one_window(settings, fields) | read_experts(settings, *_KEYS)
    ),
    write=lambda config: write_one_window(config) | write_experts(config, *_KEYS),
    harmless={*ROUTER_TRAINING, "router_jitter_noise", "num_experts"},
)
