"""LLaMA: RoPE, RMSNorm and SwiGLU. Its relatives are written as changes to it."""

from dataclasses import replace
from functools import partial

from gpt3dist.checkpoint.families import GATED, Family, Key
from gpt3dist.checkpoint.hf_rope import ROPE_KEYS, read_rope, write_rope
from gpt3dist.checkpoint.naming import Naming

_NAMING = Naming(
    modules={
        "word_embeddings": "model.embed_tokens",
        "final_norm": "model.norm",
        "head": "lm_head",
    },
    layer_prefix="model.layers.{}.",
    layer_modules={
        "input_norm": "input_layernorm",
        **{f"attention.{part}": f"self_attn.{part[0]}_proj" for part in ("query", "key", "value")},
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "attention.dense": "self_attn.o_proj",
        "post_attention_norm": "post_attention_layernorm",
        **{f"mlp.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    },
)
# Without the bias keys, which most relatives ignore.
BASE = Family(
    architecture="LlamaForCausalLM",
    naming=_NAMING,
    fixed={"normalization": "rmsnorm", "qkv_bias": False, "dense_bias": False, "mlp_bias": False},
    keys={
        "vocab_size": Key("vocab_size"),
        "hidden_size": Key("hidden_size"),
        "ffn_hidden_size": Key("intermediate_size"),
        "num_layers": Key("num_hidden_layers"),
        "num_attention_heads": Key("num_attention_heads"),
        "num_kv_heads": Key("num_key_value_heads", None),
        "head_size": Key("head_dim", None),
        "max_positions": Key("max_position_embeddings", 2048),
        "norm_epsilon": Key("rms_norm_eps", 1e-6),
        "activation": Key("hidden_act", "silu"),
        "tied_head": Key("tie_word_embeddings", False),
        "attention_dropout": Key("attention_dropout", 0.0),
    },
    activations=GATED,
    defaults=dict.fromkeys(ROPE_KEYS),
    read=read_rope,
    write=write_rope,
)
PARTIAL_ROPE = replace(
    BASE,
    defaults={**BASE.defaults, "partial_rotary_factor": 0.5},
    read=partial(read_rope, partial=True),
    write=lambda config: {"partial_rotary_factor": 1.0} | write_rope(config, partial=True),
)
ATTENTION_BIAS = dict.fromkeys(("qkv_bias", "dense_bias"), Key("attention_bias", False))
FAMILY = BASE.extended(
    keys=ATTENTION_BIAS | {"mlp_bias": Key("mlp_bias", False)},
    harmless={"pretraining_tp"},
)
