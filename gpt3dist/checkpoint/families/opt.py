"""OPT: GPT-3 with ReLU. Its 350M size norms after each sum, and has a narrower embedding."""

from typing import Any

from gpt3dist.checkpoint.families import BIASES, UNGATED, Family, Fields, Key, Settings, llama
from gpt3dist.model.config import GPT3Config


def _read(settings: Settings, fields: Fields) -> Fields:
    before, width = settings["do_layer_norm_before"], settings["word_embed_proj_dim"]
    return {
        "residual": "pre_norm" if before else "post_norm",
        "final_norm": bool(before and not settings["_remove_final_layer_norm"]),
        "embedding_size": None if width == fields["hidden_size"] else width,
    }


def _write(config: GPT3Config) -> dict[str, Any]:
    return {
        "do_layer_norm_before": config.residual == "pre_norm",
        "_remove_final_layer_norm": config.residual == "pre_norm" and not config.final_norm,
        "word_embed_proj_dim": config.embedding_size or config.hidden_size,
    }


_DECODER = {"word_embeddings": "embed_tokens", "position_embeddings": "embed_positions"}
_DECODER |= {"final_norm": "final_layer_norm", "project_in": "project_in"}
_DECODER |= {"project_out": "project_out"}
_SAME = ("vocab_size", "hidden_size", "num_layers", "num_attention_heads", "max_positions")
FAMILY = Family(
    architecture="OPTForCausalLM",
    naming=llama.BASE.naming.renamed(
        dict.fromkeys(("input_norm", "attention_output_norm"), "self_attn_layer_norm")
        | dict.fromkeys(("post_attention_norm", "mlp_output_norm"), "final_layer_norm")
        | {"attention.dense": "self_attn.out_proj", "mlp.up": "fc1", "mlp.down": "fc2"},
        modules={ours: f"model.decoder.{name}" for ours, name in _DECODER.items()}
        | {"head": "lm_head"},
        layer_prefix="model.decoder.layers.{}.",
        position_offset=2,
    ),
    keys={
        **{name: llama.BASE.keys[name] for name in (*_SAME, "attention_dropout")},
        **dict.fromkeys(BIASES, Key("enable_bias", True)),
        "ffn_hidden_size": Key("ffn_dim"),
        "activation": Key("activation_function", "relu"),
        "tied_head": Key("tie_word_embeddings", True),
        "hidden_dropout": Key("dropout", 0.1),
    },
    activations=UNGATED,
    defaults={"do_layer_norm_before": True, "_remove_final_layer_norm": False}
    | {"word_embed_proj_dim": None},
    read=_read,
    write=_write,
    harmless={"layerdrop", "init_std"},
    refused={"layer_norm_elementwise_affine": True},
)
