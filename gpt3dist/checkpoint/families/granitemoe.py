"""Granite MoE: Granite with softmax-routed experts, which are saved in two stacked tensors."""

from gpt3dist.checkpoint.families import granite
from gpt3dist.checkpoint.hf_experts import ROUTER_TRAINING, fused, read_experts, write_experts

_KEYS = ("num_local_experts", "intermediate_size")
_BLOCK = "block_sparse_moe"
FAMILY = granite.FAMILY.without("mlp_bias").extended(
    architecture="GraniteMoeForCausalLM",
    naming=fused(
        granite.FAMILY.naming.renamed({"mlp.router": f"{_BLOCK}.router.layer"}),
        f"{_BLOCK}.input_linear.weight",
        f"{_BLOCK}.output_linear.weight",
    ),
    in_memory=fused(
        granite.FAMILY.naming.renamed({"mlp.router": f"{_BLOCK}.router"}),
        f"{_BLOCK}.experts.gate_up_proj",
        f"{_BLOCK}.experts.down_proj",
    ),
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
    read=lambda settings, _: read_experts(settings, *_KEYS),
    write=lambda config: write_experts(config, *_KEYS),
    harmless=ROUTER_TRAINING,
)
