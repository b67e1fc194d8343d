"""BLOOM: ALiBi, a LayerNorm on the embeddings, and QKV fused by head."""

from gpt3dist.checkpoint.families import Family, Fields, Key, Settings
from gpt3dist.checkpoint.naming import QKV, Naming
from gpt3dist.errors import unsupported


def _read(settings: Settings, _: Fields) -> Fields:
    if settings["slow_but_exact"] and settings["pretraining_tp"] > 1:
        raise unsupported("slow_but_exact", True)  # transformers then leaves out two biases
    return {}


_NAMING = Naming(
    modules={
        "word_embeddings": "transformer.word_embeddings",
        "embedding_norm": "transformer.word_embeddings_layernorm",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    },
    layer_prefix="transformer.h.{}.",
    layer_modules={
        "input_norm": "input_layernorm",
        **dict.fromkeys(QKV, "self_attention.query_key_value"),
        "attention.dense": "self_attention.dense",
        "post_attention_norm": "post_attention_layernorm",
        "mlp.up": "mlp.dense_h_to_4h",
        "mlp.down": "mlp.dense_4h_to_h",
    },
    qkv_order="grouped",
)
FAMILY = Family(
    architecture="BloomForCausalLM",
    naming=_NAMING,
    fixed={"alibi": True, "embedding_norm": True},
    keys={
        "vocab_size": Key("vocab_size", 250880),
        "hidden_size": Key("hidden_size", alias="n_embed"),
        "num_layers": Key("n_layer", alias="num_hidden_layers"),
        "num_attention_heads": Key("n_head", alias="num_attention_heads"),
        # ALiBi has no limit, and transformers sets none. BLOOM was trained on 2048 tokens.
        "max_positions": Key("seq_length", 2048, alias="max_position_embeddings"),
        "norm_epsilon": Key("layer_norm_epsilon", 1e-5),
        "tied_head": Key("tie_word_embeddings", True),
        "post_layernorm_residual": Key("apply_residual_connection_post_layernorm", False),
        "hidden_dropout": Key("hidden_dropout", 0.0),
        "attention_dropout": Key("attention_dropout", 0.0),
    },
    activations={"gelu_new": "gelu_tanh"},
    defaults={"slow_but_exact": False, "pretraining_tp": 1},
    read=_read,
    write=lambda _: {},
    harmless={"classifier_dropout"},
)
