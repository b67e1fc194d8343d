"""Hugging Face model families: their settings and their tensor names."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpt3dist.checkpoint.hf_keys import check_keys
from gpt3dist.checkpoint.hf_rope import rope_context, rope_from_hf, rope_to_hf
from gpt3dist.checkpoint.naming import MOST_LAYERS, Naming
from gpt3dist.errors import CheckpointError, unsupported
from gpt3dist.model.config import MOST_HEADS, MOST_POSITIONS, GPT3Config
from gpt3dist.ops.interface import Activation

Settings = Mapping[str, Any]

_GPT2_ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu2": "squared_relu",
}
_GPT2_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "n_embd",
    "ffn_hidden_size": "n_inner",
    "num_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_positions": "n_positions",
    "norm_epsilon": "layer_norm_epsilon",
    "tied_head": "tie_word_embeddings",
    "scale_by_inverse_layer": "scale_attn_by_inverse_layer_idx",
    "hidden_dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
}
_GPT2_ALIASES = {  # in transformers these override GPT-2's own names
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}
_LLAMA_FIELDS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_layers": "num_hidden_layers",
    "num_attention_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "max_positions": "max_position_embeddings",
    "norm_epsilon": "rms_norm_eps",
    "tied_head": "tie_word_embeddings",
    "attention_dropout": "attention_dropout",
}
_DERIVED = ("n_inner", "num_key_value_heads", "head_dim", "attention_dropout")  # when null
_LARGEST = {
    **dict.fromkeys(("vocab_size", "hidden_size", "ffn_hidden_size"), 1 << 24),
    **dict.fromkeys(("num_attention_heads", "num_kv_heads", "head_size"), MOST_HEADS),
    "num_layers": MOST_LAYERS,
    "max_positions": MOST_POSITIONS,
}


def _fields(settings: Settings, names: Mapping[str, str]) -> dict[str, Any]:
    """GPT3Config's fields, checked here so that an error has config.json's name for them."""
    fields = {ours: settings[theirs] for ours, theirs in names.items()}
    for ours, value in fields.items():
        if value is None and names[ours] in _DERIVED:
            continue
        if most := _LARGEST.get(ours):
            _check_size(f"{names[ours]} (the model's {ours})", value, most)
        elif ours.endswith(("_epsilon", "_dropout")) and not (
            type(value) in (int, float) and 0 <= value <= 1
        ):
            raise ValueError(
                f"{names[ours]} (the model's {ours}) must be a number from 0 to 1, not {value!r}"
            )
    return fields


def _check_size(name: str, value: Any, most: int, least: int = 1) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most:,}, not {value!r}")


def _read_gpt2(settings: Settings) -> GPT3Config:
    if (activation := settings["activation_function"]) not in _GPT2_ACTIVATIONS:
        raise unsupported("activation_function", activation)
    aliases = {own: settings[usual] for usual, own in _GPT2_ALIASES.items() if usual in settings}
    settings = {**settings, **aliases}
    fields = _fields(settings, _GPT2_FIELDS)
    fields["ffn_hidden_size"] = settings["n_inner"] or 4 * settings["n_embd"]
    return GPT3Config(
        **fields,
        num_kv_heads=settings["n_head"],
        head_size=settings["n_embd"] // settings["n_head"],
        activation=_GPT2_ACTIVATIONS[activation],
        attention_scale=None if settings["scale_attn_weights"] else 1.0,
    )


def _write_gpt2(config: GPT3Config) -> dict[str, Any]:
    names = (name for name, ours in _GPT2_ACTIVATIONS.items() if ours == config.activation)
    return {theirs: getattr(config, ours) for ours, theirs in _GPT2_FIELDS.items()} | {
        "activation_function": next(names, "gelu_new"),
        "scale_attn_weights": config.attention_scale is None,
        "embd_pdrop": config.hidden_dropout,
        "n_ctx": config.max_positions,  # the older name, which llama.cpp's converter needs
    }


def _read_llama(settings: Settings) -> GPT3Config:
    if settings["hidden_act"] not in ("silu", "swish"):
        raise unsupported("hidden_act", settings["hidden_act"])
    kind, heads = settings["model_type"], settings["num_attention_heads"]
    fields = _fields(settings, _LLAMA_FIELDS)
    fields["num_kv_heads"] = settings["num_key_value_heads"] or heads
    fields["head_size"] = settings["head_dim"] or settings["hidden_size"] // heads
    fields["attention_dropout"] = settings["attention_dropout"] or 0.0
    rope = rope_from_hf(settings, fields["head_size"])
    if kind != "phi3" and rope.dims < fields["head_size"]:
        # The other classes ignore the factor for plain RoPE, and fail on it for scaled RoPE.
        if rope.kind != "default":
            raise CheckpointError(f"{kind} has no partial_rotary_factor with {rope.kind} RoPE")
        rope = dataclasses.replace(rope, dims=fields["head_size"])
    fields["max_positions"] = min(rope_context(rope, fields["max_positions"]), MOST_POSITIONS)
    attention_bias = kind in ("llama", "qwen3") and bool(settings.get("attention_bias"))
    return GPT3Config(
        **fields,
        rope=rope,
        normalization="rmsnorm",
        activation="swiglu",
        qkv_bias=attention_bias or kind == "qwen2",
        dense_bias=attention_bias,
        mlp_bias=kind == "llama" and bool(settings.get("mlp_bias")),
        qk_norm=kind == "qwen3",
        sliding_windows=_read_windows(settings),
    )


def _read_windows(settings: Settings) -> tuple[int, ...]:
    kind, layers = settings["model_type"], range(settings["num_hidden_layers"])
    window, qwen = settings.get("sliding_window"), kind.startswith("qwen")
    if not window or kind == "llama" or (qwen and not settings.get("use_sliding_window")):
        return ()
    _check_size("sliding_window", window, MOST_POSITIONS)
    if kind != "phi3" and (types := settings.get("layer_types")):  # Phi-3's layers are all alike
        if len(types) != len(layers) or set(types) - {"sliding_attention", "full_attention"}:
            raise unsupported("layer_types", types)
        sliding = [name == "sliding_attention" for name in types]
    else:
        first = settings["max_window_layers"] if qwen else 0
        _check_size("max_window_layers", first, MOST_POSITIONS, least=0)
        sliding = [layer >= first for layer in layers]
    return tuple(window * flag for flag in sliding) if any(sliding) else ()


def _write_llama(config: GPT3Config) -> dict[str, Any]:
    settings = {theirs: getattr(config, ours) for ours, theirs in _LLAMA_FIELDS.items()}
    settings |= rope_to_hf(config.rope, config.head_size) if config.rope else {}
    settings |= {"hidden_act": "silu", "attention_bias": config.dense_bias}
    settings |= {"mlp_bias": config.mlp_bias, "pad_token_id": None}
    if config.rope and config.rope.kind == "longrope":  # Phi-3's default would win otherwise
        settings["original_max_position_embeddings"] = config.rope.original_positions
    settings["sliding_window"] = max(config.sliding_windows, default=None)
    if windows := config.sliding_windows:
        settings |= {"use_sliding_window": True, "max_window_layers": 0}
        if not all(windows):
            settings["layer_types"] = [f"{'sliding' if n else 'full'}_attention" for n in windows]
    return settings


_GPT2_NAMES = Naming(
    modules={
        "word_embeddings": "transformer.wte",
        "position_embeddings": "transformer.wpe",
        "final_norm": "transformer.ln_f",
        "head": "lm_head",
    },
    layer_prefix="transformer.h.{}.",
    layer_modules={
        "input_norm": "ln_1",
        **{f"attention.{part}": "attn.c_attn" for part in ("query", "key", "value")},
        "attention.dense": "attn.c_proj",
        "post_attention_norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    conv1d=True,
)
_LLAMA_NAMES = Naming(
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
_PHI3_NAMES = dataclasses.replace(
    _LLAMA_NAMES,
    layer_modules={
        **_LLAMA_NAMES.layer_modules,
        **{f"attention.{part}": "self_attn.qkv_proj" for part in ("query", "key", "value")},
        **{f"mlp.{part}": "mlp.gate_up_proj" for part in ("gate", "up")},
    },
)


class Family(NamedTuple):
    architecture: str
    naming: Naming
    read: Callable[[Settings], GPT3Config]
    write: Callable[[GPT3Config], dict[str, Any]]
    defaults: Settings  # what transformers assumes where config.json is silent


def _llama_like(architecture: str, naming: Naming = _LLAMA_NAMES, **defaults: Any) -> Family:
    common = {
        "num_key_value_heads": None,
        "head_dim": None,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "attention_dropout": 0.0,
    }
    return Family(architecture, naming, _read_llama, _write_llama, common | defaults)


_QWEN: Settings = {
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
FAMILIES = {
    "gpt2": Family(
        "GPT2LMHeadModel",
        _GPT2_NAMES,
        _read_gpt2,
        _write_gpt2,
        {
            "vocab_size": 50257,
            "n_positions": 1024,
            "n_inner": None,
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "tie_word_embeddings": True,
            "resid_pdrop": 0.0,
            "attn_pdrop": 0.0,
        },
    ),
    "llama": _llama_like("LlamaForCausalLM"),
    "mistral": _llama_like(
        "MistralForCausalLM",
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
    ),
    "qwen2": _llama_like("Qwen2ForCausalLM", **_QWEN),
    "qwen3": _llama_like("Qwen3ForCausalLM", **_QWEN, head_dim=128),
    "phi3": _llama_like(
        "Phi3ForCausalLM",
        _PHI3_NAMES,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    ),
}


def family_of(settings: Settings) -> Family:
    if not isinstance(kind := settings.get("model_type"), str) or kind not in FAMILIES:
        raise CheckpointError(
            f"model_type {kind!r} is not supported; the supported types are {', '.join(FAMILIES)}"
        )
    return FAMILIES[kind]


def config_from_hf(settings: Settings) -> GPT3Config:
    family = family_of(settings)
    check_keys(settings)
    return family.read({**family.defaults, **settings})
