"""StarCoder2: RoPE with LayerNorm, biases and an ungated MLP; one window for all layers."""

from gpt3dist.checkpoint.families import (
    BIASES,
    UNGATED,
    Key,
    llama,
    read_one_window,
    write_one_window,
)

FAMILY = llama.BASE.extended(
    architecture="Starcoder2ForCausalLM",
    naming=llama.BASE.naming.renamed({"mlp.up": "mlp.c_fc", "mlp.down": "mlp.c_proj"}),
    fixed={"normalization": "layernorm"},
    keys={
        "norm_epsilon": Key("norm_epsilon", 1e-5),
        "hidden_dropout": Key("residual_dropout", 0.0),
        **dict.fromkeys(BIASES, Key("use_bias", True)),
    },
    activations=UNGATED,
    defaults={
        "hidden_act": "gelu_pytorch_tanh",
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": True,
        "sliding_window": None,
    },
    read=read_one_window,
    write=write_one_window,
    harmless={"embedding_dropout"},
)
