"""GPT-2: learned positions, LayerNorm, and Conv1D matrices, which are stored [in, out]."""

from gpt3dist.checkpoint.families import UNGATED, Family, Key
from gpt3dist.checkpoint.naming import QKV, Naming

_NAMING = Naming(
    modules={
        "word_embeddings": "transformer.wte",
        "position_embeddings": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    },
    layer_prefix="transformer.h.{}.",
    layer_modules={
        "input_norm": "ln_1",
        **dict.fromkeys(QKV, "attn.c_attn"),
        "attention.dense": "attn.c_proj",
        "post_attention_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    conv1d=True,
)
FAMILY = Family(
    architecture="GPT2LMHeadModel",
    naming=_NAMING,
    keys={
        "vocab_size": Key("vocab_size", 50257),
        "hidden_size": Key("n_embd", alias="hidden_size"),
        "ffn_hidden_size": Key("n_inner", None),
        "num_layers": Key("n_layer", alias="num_hidden_layers"),
        "num_attention_heads": Key("n_head", alias="num_attention_heads"),
        "max_positions": Key("n_positions", 1024, alias="max_position_embeddings"),
        "norm_epsilon": Key("layer_norm_epsilon", 1e-5),
        "activation": Key("activation_function", "gelu_new"),
        "tied_head": Key("tie_word_embeddings", True),
        "scale_by_inverse_layer": Key("scale_attn_by_inverse_layer_idx", False),
        "hidden_dropout": Key("resid_pdrop", 0.0),
        "attention_dropout": Key("attn_pdrop", 0.0),
    },
    activations=UNGATED,
    defaults={"scale_attn_weights": True},
    read=lambda settings, _: {"attention_scale": None if settings["scale_attn_weights"] else 1.0},
    write=lambda config: {
        "scale_attn_weights": config.attention_scale is None,
        "embd_pdrop": config.hidden_dropout,
        "n_ctx": config.max_positions,  # the older name, which llama.cpp's converter needs
    },
    harmless={
        *("reorder_and_upcast_attn", "embd_pdrop", "classifier_dropout", "hidden_dropout"),
        *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
        *("summary_first_dropout", "summary_last_dropout"),
    },
    refused={"add_cross_attention": False},
)
