"""Hugging Face model families. Each is the `FAMILY` of the file here named after its model_type.

Every key that transformers reads from a config.json is honoured, harmless or refused. Generation
options are in `generation_settings`, and the keys within the RoPE settings in `hf_rope`. A key that
transformers does not know is a user's note, and is ignored.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from gpt3dist.checkpoint.naming import MOST_LAYERS, Naming
from gpt3dist.errors import CheckpointError, unsupported
from gpt3dist.model.config import MOST_HEADS, MOST_POSITIONS, GPT3Config
from gpt3dist.ops.interface import Activation

Settings = Mapping[str, Any]  # the content of a config.json
Fields = dict[str, Any]  # arguments of GPT3Config

MODEL_TYPES = tuple(module.name for module in pkgutil.iter_modules(__path__))

# The keys of every family. These are honoured where the weights and the end tokens are read.
HONOURED = {
    *("model_type", "bos_token_id", "eos_token_id"),
    *("quantization_config", "compression_config", "transformers_weights"),
}
HARMLESS = {
    # Records. The stored type is read from the tensors, and no code that a folder names is run.
    *("transformers_version", "architectures", "_name_or_path", "dtype", "torch_dtype"),
    *("auto_map", "tokenizer_class"),
    # How transformers computes or returns the same logits.
    *("use_cache", "return_dict", "output_hidden_states", "output_attentions", "pad_token_id"),
    *("chunk_size_feed_forward", "attn_implementation", "_attn_implementation"),
    # Training, and classification heads, whose tensors would be refused.
    *("initializer_range", "id2label", "label2id", "problem_type"),
}
# Each with the only value, besides null, that describes a supported model.
REFUSED: Settings = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "attention_chunk_size": None,
    "num_kv_shared_layers": 0,
    "per_layer_config": {},
    "pruned_heads": {},
}
_NOT_BUILT = {
    "multi-head latent attention": (
        *("deepseek_v2", "deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe_lite", "glm_moe_dsa"),
        *("minicpm3", "longcat_flash"),
    ),
    "a recurrent state (linear attention or Mamba layers)": (
        *("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        *("nemotron_h", "mamba", "mamba2", "jamba", "bamba", "zamba2", "falcon_h1"),
        *("falcon_mamba", "granitemoehybrid", "recurrent_gemma", "olmo_hybrid", "kimi_linear"),
    ),
}
_LARGEST = {  # a mistyped size would otherwise fill memory
    **dict.fromkeys(("vocab_size", "hidden_size", "ffn_hidden_size"), 1 << 24),
    **dict.fromkeys(("num_attention_heads", "num_kv_heads", "head_size"), MOST_HEADS),
    "num_layers": MOST_LAYERS,
    "max_positions": MOST_POSITIONS,
}


# transformers' names. The first of each activation is the one that is exported.
GATED: Mapping[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "swiglu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "geglu_tanh"),
    "gelu": "geglu",
}
UNGATED: Mapping[str, Activation] = {
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "squared_relu",
}
BIASES = ("qkv_bias", "dense_bias", "mlp_bias")


class Key(NamedTuple):
    """A key of config.json that is a GPT3Config field under another name."""

    name: str
    default: Any = ...  # what transformers assumes if it is absent; `...` if it must be there
    alias: str | None = None  # a key that overrides this one


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one model_type spells a model. Its tables serve reading and export alike."""

    architecture: str  # transformers' class
    naming: Naming  # as save_pretrained writes by default
    in_memory: Naming | None = None  # of transformers' modules, if it differs; read from files too
    keys: Mapping[str, Key]  # by GPT3Config field
    activations: Mapping[str, Activation]
    fixed: Settings = field(default_factory=dict)  # GPT3Config fields that no key decides
    defaults: Settings  # of the keys that `read` reads, and any that override those in `keys`
    read: Callable[[Settings, Fields], Fields]  # the remaining fields, given the others
    write: Callable[[GPT3Config], dict[str, Any]]  # the inverse; it leaves out what it cannot say
    harmless: Set[str] = frozenset()  # besides HARMLESS
    refused: Settings = field(default_factory=dict)  # besides REFUSED
    prepare: Callable[[Settings], Settings] = lambda given: given  # runs before the tables
    unused: Callable[[str, GPT3Config], object] = lambda *_: False  # a stored tensor to skip

    @property
    def namings(self) -> list[Naming]:
        return [self.naming, self.in_memory] if self.in_memory else [self.naming]

    def extended(self, **changes: Any) -> Self:
        """A relative. Its tables are added to these, and its `read` and `write` run after these."""
        for name in changes.keys() & {"keys", "fixed", "defaults", "harmless", "refused"}:
            changes[name] = getattr(self, name) | changes[name]
        for name in changes.keys() & {"read", "write"}:
            steps = getattr(self, name), changes[name]
            changes[name] = lambda *given, steps=steps: steps[0](*given) | steps[1](*given)
        return replace(self, **changes)

    def without(self, *fields: str) -> Self:
        """A relative that has no keys for these fields."""
        return replace(self, keys={n: key for n, key in self.keys.items() if n not in fields})

    def config(self, given: Settings) -> GPT3Config:
        """The model that a config.json describes."""
        given, keys = self.prepare(given), self.keys.values()
        defaults = {key.name: key.default for key in keys if key.default is not ...}
        defaults |= self.defaults
        aliased = {key.name: given[key.alias] for key in keys if key.alias and key.alias in given}
        settings = {**defaults, **given, **aliased}
        for name, supported in {**REFUSED, **self.refused}.items():
            if settings.get(name) not in (None, supported):
                raise unsupported(name, settings[name])
        for name, default in defaults.items():
            if isinstance(default, bool) and settings[name] not in (None, True, False):
                raise ValueError(f"{name} must be true or false, not {settings[name]!r}")
        fields = {**self.fixed, **self._fields(settings)}
        return GPT3Config(**fields | self.read(settings, fields))

    def settings(self, config: GPT3Config) -> dict[str, Any]:
        """The nearest config.json. Reading it back shows whether it lost anything."""
        activation = min(self.activations, key=lambda n: self.activations[n] != config.activation)
        fields: Fields = vars(config) | {"activation": activation}
        settings = {key.name: fields[name] for name, key in self.keys.items()}
        for name in filter(self.keys.__contains__, BIASES):  # one key may switch on several
            settings[self.keys[name].name] |= fields[name]
        return settings | self.write(config)

    def _fields(self, settings: Settings) -> Fields:
        """The fields of `keys`, checked here so that an error has config.json's name for them."""
        fields = {name: settings[key.name] for name, key in self.keys.items()}
        activation = fields.get("activation", next(iter(self.activations)))
        if activation not in list(self.activations):
            raise unsupported(self.keys["activation"].name, activation)
        fields |= {name: bool(value) for name, value in fields.items() if name.endswith("_bias")}
        derived = {  # where a family has no key for the field, or its value is null
            "ffn_hidden_size": lambda: 4 * fields["hidden_size"],
            "num_kv_heads": lambda: fields["num_attention_heads"],
            "head_size": lambda: fields["hidden_size"] // fields["num_attention_heads"],
            "attention_dropout": lambda: 0.0,
        }
        for name, value in fields.items():
            label = f"{self.keys[name].name} (the model's {name})"
            if value is None and name in derived:
                continue
            if name in _LARGEST:
                check_size(label, value, _LARGEST[name])
            elif name.endswith(("_epsilon", "_dropout")) and not (
                type(value) in (int, float) and 0 <= value <= 1
            ):
                raise ValueError(f"{label} must be a number from 0 to 1, not {value!r}")
        fields["activation"] = self.activations[activation]
        return fields | {name: rule() for name, rule in derived.items() if fields.get(name) is None}


def get_family(model_type: object) -> Family:
    if needs := next((what for what, kinds in _NOT_BUILT.items() if model_type in kinds), None):
        raise CheckpointError(f"model_type {model_type!r} has {needs}, which is not supported")
    if model_type not in MODEL_TYPES:
        raise CheckpointError(
            f"model_type {model_type!r} is not supported; "
            f"the supported types are {', '.join(MODEL_TYPES)}"
        )
    return importlib.import_module(f"{__name__}.{model_type}").FAMILY


def config_from_hf(settings: Settings) -> GPT3Config:
    return get_family(settings.get("model_type")).config(settings)


def check_size(name: str, value: Any, most: int = MOST_POSITIONS, least: int = 1) -> None:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be an integer from {least} to {most:,}, not {value!r}")


def read_windows(window: Any, types: Any, layers: int, first: Any = 0) -> Fields:
    """Sliding-window attention in the layers that `layer_types` names, or else from `first` on."""
    if not window:
        return {}
    check_size("sliding_window", window)
    if not types:
        check_size("max_window_layers", first, least=0)
        types = layer_types(n >= first for n in range(layers))
    if len(types) != layers or set(types) - {"sliding_attention", "full_attention"}:
        raise unsupported("layer_types", types)
    windows = tuple(window * (name == "sliding_attention") for name in types)
    return {"sliding_windows": windows if any(windows) else ()}


def read_one_window(settings: Settings, fields: Fields) -> Fields:
    """For a class that gives all layers the same window, whatever `layer_types` says."""
    return read_windows(settings["sliding_window"], None, fields["num_layers"])


def write_one_window(config: GPT3Config) -> dict[str, Any]:
    return {"sliding_window": max(config.sliding_windows, default=None)}


def write_windows(config: GPT3Config) -> dict[str, Any]:
    """For a class in which all layers have the window unless `layer_types` is given."""
    return write_one_window(config) if all(config.sliding_windows) else write_layer_types(config)


def read_periodic_windows(settings: Settings, fields: Fields, period: Any) -> Fields:
    """Unless `layer_types` is given, every `period`th layer has full attention."""
    check_size("sliding_window_pattern", period)
    usual = layer_types((n + 1) % period for n in range(fields["num_layers"]))
    return read_windows(settings["sliding_window"], settings["layer_types"] or usual, len(usual))


def write_layer_types(config: GPT3Config) -> dict[str, Any]:
    windows = config.sliding_windows or (0,) * config.num_layers
    size = {"sliding_window": max(windows)} if any(windows) else {}
    return size | {"layer_types": layer_types(windows)}


def layer_types(windowed: Iterable[object]) -> list[str]:
    return [f"{'sliding' if window else 'full'}_attention" for window in windowed]
