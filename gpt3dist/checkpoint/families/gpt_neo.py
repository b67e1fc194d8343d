"""GPT-Neo: GPT-2 with unscaled scores, no QKV biases, and a window in its local layers."""

from typing import Any

from gpt3dist.checkpoint.families import UNGATED, Family, Fields, Key, Settings, gpt2, read_windows
from gpt3dist.errors import unsupported
from gpt3dist.model.config import GPT3Config

_LAYER_TYPES = {"global": "full_attention", "local": "sliding_attention"}


def _read(settings: Settings, fields: Fields) -> Fields:
    layers, patterns = fields["num_layers"], settings["attention_types"]
    kinds = settings["attention_layers"]
    if kinds is None:
        kinds = [kind for pattern, count in patterns for kind in pattern * min(count, layers + 1)]
    if len(kinds) != layers or set(kinds) - _LAYER_TYPES.keys():
        raise unsupported("attention_types", patterns)
    return read_windows(settings["window_size"], [_LAYER_TYPES[kind] for kind in kinds], layers)


def _write(config: GPT3Config) -> dict[str, Any]:
    windows = config.sliding_windows or (0,) * config.num_layers
    kinds = ["local" if window else "global" for window in windows]
    return {"attention_types": [[kinds, 1]], "window_size": max(windows) or 256}


FAMILY = Family(
    architecture="GPTNeoForCausalLM",
    naming=gpt2.FAMILY.naming.renamed(
        {f"attention.{n}": f"attn.attention.{n[0]}_proj" for n in ("query", "key", "value")}
        | {"attention.dense": "attn.attention.out_proj"},
        conv1d=False,
    ),
    fixed={"qkv_bias": False, "attention_scale": 1.0},
    keys={
        "vocab_size": Key("vocab_size", 50257),
        "hidden_size": Key("hidden_size"),
        "ffn_hidden_size": Key("intermediate_size", None),
        "num_layers": Key("num_layers", alias="num_hidden_layers"),
        "num_attention_heads": Key("num_heads", alias="num_attention_heads"),
        "max_positions": Key("max_position_embeddings", 2048),
        "norm_epsilon": Key("layer_norm_epsilon", 1e-5),
        "activation": Key("activation_function", "gelu_new"),
        "tied_head": Key("tie_word_embeddings", True),
        "hidden_dropout": Key("resid_dropout", 0.0),
        "attention_dropout": Key("attention_dropout", 0.0),
    },
    activations=UNGATED,
    defaults={
        "attention_types": [[["global", "local"], 12]],
        "attention_layers": None,
        "window_size": 256,
    },
    read=_read,
    write=_write,
    harmless={"embed_dropout", "classifier_dropout", "_is_quantized"},
)
