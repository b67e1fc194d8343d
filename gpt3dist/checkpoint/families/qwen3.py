"""Qwen3: Qwen2 with an RMSNorm on each query and key head, and LLaMA's optional biases."""

from gpt3dist.checkpoint.families import llama, qwen2

FAMILY = qwen2.FAMILY.extended(
    architecture="Qwen3ForCausalLM",
    fixed={"qk_norm": True},
    keys=llama.ATTENTION_BIAS,
    defaults={"head_dim": 128},
)
