"""The model described as data: what each layer computes, and the tensors that it needs.

Tensor names, shapes, shards, memory estimates and the torch module's parameter names are all
derived from these specs.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpt3dist.model.config import GPT3Config
from gpt3dist.ops.interface import ACTIVATIONS, Activation

# What a dimension of a tensor counts. `Shard.span` gives a rank's part of each.
Axis = Literal["hidden", "head", "positions", "heads", "kv_heads", "ffn", "vocabulary"]
# Each sublayer F gives x + F(norm(x)) under "pre_norm", and norm(x) + F(norm(x)) under
# "normed_residual", which is Megatron's apply_residual_connection_post_layernorm.
Residual = Literal["pre_norm", "normed_residual"]

WORD_EMBEDDINGS = "embedding.word_embeddings"
POSITION_EMBEDDINGS = "embedding.position_embeddings"
FINAL_NORM = "final_layernorm"
OUTPUT_LAYER = "output_layer"  # absent when the word embeddings are also the head


class ModuleSpec(NamedTuple):
    """One weight and its optional bias, as a back end holds them.

    "column" and "row" are Megatron's column- and row-parallel linear layers. A "head" gives the
    logits, and may be the embedding too.
    """

    kind: Literal["embedding", "head", "norm", "column", "row"]
    # The canonical tensors, without ".weight" or ".bias", that are stacked along the outputs.
    parts: dict[str, tuple[Axis, ...]]
    bias: bool = False
    gated: bool = False  # the parts are a gated activation's gate and up projections

    @property
    def linear(self) -> bool:
        return self.kind in ("column", "row")


Modules = dict[str, ModuleSpec]  # by their paths in Megatron's module tree


@dataclass(frozen=True)
class NormSpec:
    rms: bool  # RMSNorm, which has no bias, rather than LayerNorm
    epsilon: float

    def module(self, name: str, axis: Axis = "hidden") -> ModuleSpec:
        return ModuleSpec("norm", {name: (axis,)}, bias=not self.rms)


@dataclass(frozen=True)
class AttentionSpec:
    scale: float  # of the scores
    window: int  # of sliding-window attention; 0 for none
    rope: bool
    qk_norm: NormSpec | None  # on each query and key head
    qkv_bias: bool
    dense_bias: bool

    def modules(self, name: str) -> Modules:
        qkv: dict[str, tuple[Axis, ...]] = {
            f"{name}.query": ("heads", "hidden"),
            f"{name}.key": ("kv_heads", "hidden"),
            f"{name}.value": ("kv_heads", "hidden"),
        }
        modules = {"query_key_value": ModuleSpec("column", qkv, self.qkv_bias)}
        if self.qk_norm:
            for norm in ("query_norm", "key_norm"):
                modules[norm] = self.qk_norm.module(f"{name}.{norm}", "head")
        dense = ModuleSpec("row", {f"{name}.dense": ("hidden", "heads")}, self.dense_bias)
        return modules | {"dense": dense}


@dataclass(frozen=True)
class MLPSpec:
    activation: Activation
    bias: bool

    def modules(self, name: str) -> Modules:
        gated = ACTIVATIONS[self.activation].gated
        inputs = (f"{name}.gate", f"{name}.up") if gated else (f"{name}.up",)
        return {
            "dense_h_to_4h": ModuleSpec(
                "column", dict.fromkeys(inputs, ("ffn", "hidden")), self.bias, gated
            ),
            "dense_4h_to_h": ModuleSpec("row", {f"{name}.down": ("hidden", "ffn")}, self.bias),
        }


@dataclass(frozen=True)
class LayerSpec:
    norm: NormSpec
    attention: AttentionSpec
    mlp: MLPSpec
    residual: Residual

    def modules(self, name: str) -> Modules:
        return {
            "input_layernorm": self.norm.module(f"{name}.input_norm"),
            **_nested("self_attention", self.attention.modules(f"{name}.attention")),
            "post_attention_layernorm": self.norm.module(f"{name}.post_attention_norm"),
            **_nested("mlp", self.mlp.modules(f"{name}.mlp")),
        }


def norm_spec(config: GPT3Config) -> NormSpec:
    return NormSpec(config.normalization == "rmsnorm", config.norm_epsilon)


def layer_spec(config: GPT3Config, index: int) -> LayerSpec:
    norm = norm_spec(config)
    attention = AttentionSpec(
        scale=config.score_scale(index),
        window=config.sliding_windows[index] if config.sliding_windows else 0,
        rope=config.rope is not None,
        qk_norm=norm if config.qk_norm else None,
        qkv_bias=config.qkv_bias,
        dense_bias=config.dense_bias,
    )
    residual: Residual = "normed_residual" if config.post_layernorm_residual else "pre_norm"
    return LayerSpec(norm, attention, MLPSpec(config.activation, config.mlp_bias), residual)


def model_modules(config: GPT3Config) -> Modules:
    """Every module of the whole model, in the order of the forward pass."""
    words: dict[str, tuple[Axis, ...]] = {"word_embeddings": ("vocabulary", "hidden")}
    modules = {WORD_EMBEDDINGS: ModuleSpec("head" if config.tied_head else "embedding", words)}
    if config.learned_positions:
        modules[POSITION_EMBEDDINGS] = ModuleSpec(
            "embedding", {"position_embeddings": ("positions", "hidden")}
        )
    for index in range(config.num_layers):
        name = f"layers.{index}"
        modules |= _nested(name, layer_spec(config, index).modules(name))
    modules[FINAL_NORM] = norm_spec(config).module("final_norm")
    if not config.tied_head:
        modules[OUTPUT_LAYER] = ModuleSpec("head", {"head": ("vocabulary", "hidden")})
    return modules


def _nested(parent: str, modules: Modules) -> Modules:
    return {f"{parent}.{path}": module for path, module in modules.items()}
