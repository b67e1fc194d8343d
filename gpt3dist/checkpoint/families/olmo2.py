"""OLMo 2: LLaMA with norms on the sublayers' outputs, and on Q and K across all heads."""

from gpt3dist.checkpoint.families import llama

FAMILY = llama.BASE.extended(
    architecture="Olmo2ForCausalLM",
    naming=llama.BASE.naming.renamed(
        {
            "attention_output_norm": "post_attention_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        }
    ),
    fixed={"residual": "output_norm", "qk_norm_across_heads": True},
    keys=llama.ATTENTION_BIAS,
    defaults={"rms_norm_eps": 1e-5},
)
