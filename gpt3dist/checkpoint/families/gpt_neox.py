"""GPT-NeoX and Pythia: attention beside the MLP, RoPE on part of a head, and QKV fused by head."""

from dataclasses import replace
from typing import Any

from gpt3dist.checkpoint.families import UNGATED, Fields, Key, Settings, llama
from gpt3dist.checkpoint.hf_rope import read_rope
from gpt3dist.checkpoint.naming import QKV
from gpt3dist.errors import unsupported
from gpt3dist.model.config import GPT3Config

_ROPE_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


def _read(settings: Settings, fields: Fields) -> Fields:
    if settings["head_dim"] not in (None, fields["head_size"]):
        raise unsupported("head_dim", settings["head_dim"])
    renamed = {usual: settings[own] for usual, own in _ROPE_NAMES.items()}
    residual = "parallel" if settings["use_parallel_residual"] else "pre_norm"
    return read_rope({**settings, **renamed}, fields, partial=True) | {"residual": residual}


def _write(config: GPT3Config) -> dict[str, Any]:
    rope = llama.PARTIAL_ROPE.write(config)
    rope |= {own: rope[usual] for usual, own in _ROPE_NAMES.items() if usual in rope}
    return rope | {"use_parallel_residual": config.residual == "parallel"}


_MODULES = {"word_embeddings": "gpt_neox.embed_in", "final_norm": "gpt_neox.final_layer_norm"}
_NAMING = llama.BASE.naming.renamed(
    dict.fromkeys(QKV, "attention.query_key_value")
    | {"attention.dense": "attention.dense"}
    | {"mlp.up": "mlp.dense_h_to_4h", "mlp.down": "mlp.dense_4h_to_h"},
    modules=_MODULES | {"head": "embed_out"},
    layer_prefix="gpt_neox.layers.{}.",
    qkv_order="grouped",
)
FAMILY = replace(
    llama.BASE.without("num_kv_heads", "head_size"), read=_read, write=_write
).extended(
    architecture="GPTNeoXForCausalLM",
    naming=_NAMING,
    in_memory=replace(_NAMING, modules=_MODULES | {"head": "lm_head"}),
    fixed={"normalization": "layernorm", "mlp_bias": True},
    keys={
        "norm_epsilon": Key("layer_norm_eps", 1e-5),
        "hidden_dropout": Key("hidden_dropout", 0.0),
        **llama.ATTENTION_BIAS,
    },
    activations=UNGATED,
    defaults={"hidden_act": "gelu", "attention_bias": True, "use_parallel_residual": True}
    | {"rotary_pct": 0.25, "rotary_emb_base": 10000.0, "head_dim": None},
    harmless={"classifier_dropout", "is_decoder"},
)
