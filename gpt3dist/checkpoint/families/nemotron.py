"""Nemotron: zero-centred LayerNorm, RoPE on half of a head, and an ungated squared ReLU."""

from gpt3dist.checkpoint.families import UNGATED, Key, llama

FAMILY = llama.PARTIAL_ROPE.extended(
    architecture="NemotronForCausalLM",
    naming=llama.BASE.naming.renamed({}, zero_centered=True),
    fixed={"normalization": "layernorm"},
    keys={
        "norm_epsilon": Key("norm_eps", 1e-5),
        "mlp_bias": Key("mlp_bias", False),
        **llama.ATTENTION_BIAS,
    },
    activations=UNGATED,
    defaults={"hidden_act": "relu2", "max_position_embeddings": 4096},
)
