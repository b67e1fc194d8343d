"""The model described as data: what each layer computes, and the tensors that it needs.

Tensor names, shapes, shards, memory estimates and the torch module's parameter names are all
derived from these specs.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpt3dist.model.config import GPT3Config, Residual
from gpt3dist.model.experts_config import ExpertsConfig
from gpt3dist.model.rope import RopeConfig
from gpt3dist.ops.interface import ACTIVATIONS, Activation

# What a dimension of a tensor counts. `Shard.span` gives a rank's part of each.
Axis = Literal[
    "hidden",
    "embedding",  # the word embeddings' width
    "head",  # one head's channels
    "positions",
    "heads",  # all query heads' channels
    "kv_heads",
    "head_count",  # one element for each query head
    "ffn",
    "vocabulary",
    "experts",
    "expert_ffn",  # one routed expert's columns
    "shared_ffn",
    "one",
]

WORD_EMBEDDINGS = "embedding.word_embeddings"
POSITION_EMBEDDINGS = "embedding.position_embeddings"
PROJECT_IN = "embedding.project_in"
EMBEDDING_NORM = "embedding.layernorm"
FINAL_NORM = "final_layernorm"
PROJECT_OUT = "project_out"
OUTPUT_LAYER = "output_layer"  # absent when the word embeddings are also the head


class ModuleSpec(NamedTuple):
    """One weight and its optional bias, as a back end holds them.

    "column" and "row" are Megatron's column- and row-parallel linear layers, and every rank holds
    the whole of a "replicated" one. A "head" gives the logits, and may be the embedding too. A
    "vector", such as a norm's gain, and a "router" matrix are kept in fp32.
    """

    kind: Literal["embedding", "head", "vector", "column", "row", "replicated", "router"]
    # The canonical tensors, without ".weight" or ".bias", that are stacked along the outputs.
    parts: dict[str, tuple[Axis, ...]]
    bias: bool = False
    gated: bool = False  # the parts are a gated activation's gate and up projections
    experts: int = 0  # the parts belong to this many experts, one after another

    @property
    def linear(self) -> bool:
        return self.kind in ("column", "row", "replicated")


Modules = dict[str, ModuleSpec]  # by their paths in Megatron's module tree


@dataclass(frozen=True)
class NormSpec:
    rms: bool  # RMSNorm, which has no bias, rather than LayerNorm
    epsilon: float

    def module(self, name: str, axis: Axis = "hidden") -> ModuleSpec:
        return ModuleSpec("vector", {name: (axis,)}, bias=not self.rms)


@dataclass(frozen=True)
class AttentionSpec:
    scale: float  # of the scores
    window: int  # of sliding-window attention; 0 for none
    softcap: float  # of the scores; 0 for none
    rope: RopeConfig | None
    alibi: bool
    sinks: bool
    qk_norm: NormSpec | None  # on each query and key head
    heads_norm: NormSpec | None  # across all query heads, and across all key heads
    clip: float  # the limit of queries, keys and values; 0 for none
    output_gate: bool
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
        if self.heads_norm:
            modules["query_norm"] = self.heads_norm.module(f"{name}.query_norm", "heads")
            modules["key_norm"] = self.heads_norm.module(f"{name}.key_norm", "kv_heads")
        if self.sinks:
            modules["sinks"] = ModuleSpec("vector", {f"{name}.sinks": ("head_count",)})
        if self.output_gate:
            gate: dict[str, tuple[Axis, ...]] = {f"{name}.gate": ("heads", "hidden")}
            modules["output_gate"] = ModuleSpec("column", gate, self.qkv_bias)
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
class ExpertsSpec:
    config: ExpertsConfig
    activation: Activation
    bias: bool

    def modules(self, name: str) -> Modules:
        config = self.config
        router: dict[str, tuple[Axis, ...]] = {f"{name}.router": ("experts", "hidden")}
        modules = {"router": ModuleSpec("router", router, config.router_bias)}
        if config.choice_bias:
            modules["choice_bias"] = ModuleSpec("vector", {f"{name}.choice_bias": ("experts",)})
        routed = [f"{name}.experts.{index}" for index in range(config.count)]
        modules |= _nested("experts", self._stacked(routed, "expert_ffn"))
        if config.shared_ffn_hidden_size:
            modules |= _nested("shared_experts", self._stacked([f"{name}.shared"], "shared_ffn"))
        if config.shared_gate:
            modules["shared_gate"] = ModuleSpec(
                "router", {f"{name}.shared_gate": ("one", "hidden")}
            )
        return modules

    def _stacked(self, names: list[str], width: Axis) -> Modules:
        """An MLP's modules, each with the parts of all the named experts."""
        modules = MLPSpec(self.activation, self.bias).modules("")
        for path, module in modules.items():
            parts = {
                name + part: tuple(width if axis == "ffn" else axis for axis in axes)
                for name in names
                for part, axes in module.parts.items()
            }
            modules[path] = module._replace(parts=parts, experts=len(names))
        return modules


@dataclass(frozen=True)
class LayerSpec:
    norm: NormSpec
    attention: AttentionSpec
    mlp: MLPSpec | ExpertsSpec
    residual: Residual
    normed_residual: bool  # a sublayer's normed input is also its residual
    residual_multiplier: float

    def modules(self, name: str) -> Modules:
        def norm(module: str, tensor: str, present: bool) -> Modules:
            return {module: self.norm.module(f"{name}.{tensor}")} if present else {}

        before = self.residual not in ("post_norm", "output_norm")
        after = self.residual in ("post_norm", "output_norm", "sandwich_norm")
        before_mlp = before and self.residual != "parallel_shared_norm"
        return {
            **norm("input_layernorm", "input_norm", before),
            **_nested("self_attention", self.attention.modules(f"{name}.attention")),
            **norm("attention_output_layernorm", "attention_output_norm", after),
            **norm("post_attention_layernorm", "post_attention_norm", before_mlp),
            **_nested("mlp", self.mlp.modules(f"{name}.mlp")),
            **norm("mlp_output_layernorm", "mlp_output_norm", after),
        }


def norm_spec(config: GPT3Config) -> NormSpec:
    return NormSpec(config.normalization == "rmsnorm", config.norm_epsilon)


def layer_spec(config: GPT3Config, index: int) -> LayerSpec:
    norm = norm_spec(config)
    window = config.sliding_windows[index] if config.sliding_windows else 0
    rope = config.window_rope if window and config.window_rope else config.rope
    attention = AttentionSpec(
        scale=config.score_scale(index),
        window=window,
        softcap=config.attention_softcap,
        rope=None if index in config.layers_without_rope else rope,
        alibi=config.alibi,
        sinks=config.attention_sinks,
        qk_norm=norm if config.qk_norm else None,
        heads_norm=norm if config.qk_norm_across_heads else None,
        clip=config.clip_qkv,
        output_gate=config.attention_output_gate,
        qkv_bias=config.qkv_bias,
        dense_bias=config.dense_bias,
    )
    return LayerSpec(
        norm=norm,
        attention=attention,
        mlp=_mlp_spec(config, index),
        residual=config.residual,
        normed_residual=config.post_layernorm_residual,
        residual_multiplier=config.residual_multiplier,
    )


def _mlp_spec(config: GPT3Config, index: int) -> MLPSpec | ExpertsSpec:
    if config.experts and index not in config.experts.dense_layers:
        return ExpertsSpec(config.experts, config.activation, config.mlp_bias)
    return MLPSpec(config.activation, config.mlp_bias)


def model_modules(config: GPT3Config) -> Modules:
    """Every module of the whole model, in the order of the forward pass."""
    table: tuple[Axis, ...] = ("vocabulary", "embedding")
    words = ModuleSpec("head" if config.tied_head else "embedding", {"word_embeddings": table})
    modules = {WORD_EMBEDDINGS: words}
    if config.embedding_size:
        modules[PROJECT_IN] = ModuleSpec("replicated", {"project_in": ("hidden", "embedding")})
    if config.learned_positions:
        modules[POSITION_EMBEDDINGS] = ModuleSpec(
            "embedding", {"position_embeddings": ("positions", "hidden")}
        )
    if config.embedding_norm:
        modules[EMBEDDING_NORM] = norm_spec(config).module("embedding_norm")
    for index in range(config.num_layers):
        name = f"layers.{index}"
        modules |= _nested(name, layer_spec(config, index).modules(name))
    if config.final_norm:
        modules[FINAL_NORM] = norm_spec(config).module("final_norm")
    if config.embedding_size:
        modules[PROJECT_OUT] = ModuleSpec("replicated", {"project_out": ("embedding", "hidden")})
    if not config.tied_head:
        modules[OUTPUT_LAYER] = ModuleSpec("head", {"head": table}, config.head_bias)
    return modules


def _nested(parent: str, modules: Modules) -> Modules:
    return {f"{parent}.{path}": module for path, module in modules.items()}
