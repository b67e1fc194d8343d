"""The canonical tensors of a model, and the slice of each that a rank holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpt3dist.model.config import GPT3Config
from gpt3dist.ops.weight import Array, Weight
from gpt3dist.parallel.partition import Partition

_VOCABULARY_UNIT = 64  # the widest native tile


class StoredTensor(Protocol):
    """A tensor that is read only where it is indexed. Arrays and `Weight`s qualify too."""

    def __getitem__(self, index: tuple[slice, ...], /) -> Array:
        """One unit-step slice for each dimension. The result may be a view of a mapped file."""


class TensorSpec(NamedTuple):
    axes: tuple[str, ...]  # what each dimension counts; see Shard.span
    shape: tuple[int, ...]


def canonical_tensors(config: GPT3Config) -> dict[str, TensorSpec]:
    """Every tensor of the model by name. Linear weights are [out, in]."""
    axes: dict[str, tuple[str, ...]] = {"word_embeddings.weight": ("vocabulary", "hidden")}

    def add(name: str, bias: bool, *dimensions: str) -> None:
        axes[f"{name}.weight"] = dimensions
        if bias:
            axes[f"{name}.bias"] = dimensions[:1]

    norm_bias = config.normalization == "layernorm"
    if config.rope is None:
        add("position_embeddings", False, "positions", "hidden")
    for layer in (f"layers.{index}" for index in range(config.num_layers)):
        add(f"{layer}.input_norm", norm_bias, "hidden")
        add(f"{layer}.attention.query", config.qkv_bias, "heads", "hidden")
        add(f"{layer}.attention.key", config.qkv_bias, "kv_heads", "hidden")
        add(f"{layer}.attention.value", config.qkv_bias, "kv_heads", "hidden")
        if config.qk_norm:
            add(f"{layer}.attention.query_norm", norm_bias, "head")
            add(f"{layer}.attention.key_norm", norm_bias, "head")
        add(f"{layer}.attention.dense", config.dense_bias, "hidden", "heads")
        add(f"{layer}.post_attention_norm", norm_bias, "hidden")
        if config.activation == "swiglu":
            add(f"{layer}.mlp.gate", config.mlp_bias, "ffn", "hidden")
        add(f"{layer}.mlp.up", config.mlp_bias, "ffn", "hidden")
        add(f"{layer}.mlp.down", config.mlp_bias, "hidden", "ffn")
    add("final_norm", norm_bias, "hidden")
    if not config.tied_head:
        add("head", False, "vocabulary", "hidden")
    whole = Shard(config)
    return {
        name: TensorSpec(dimensions, tuple(len(whole.span(axis)) for axis in dimensions))
        for name, dimensions in axes.items()
    }


@dataclass(frozen=True)
class Shard:
    """What tensor-parallel rank `rank` of pipeline stage `stage` owns."""

    config: GPT3Config
    tp: int = 1
    rank: int = 0
    pp: int = 1
    stage: int = 0

    @property
    def layers(self) -> range:
        return Partition(self.config.num_layers, self.pp)[self.stage]

    @property
    def first_stage(self) -> bool:
        return self.stage == 0

    @property
    def last_stage(self) -> bool:
        return self.stage == self.pp - 1

    @property
    def heads(self) -> range:
        return Partition(self.config.num_attention_heads, self.tp)[self.rank]

    @property
    def kv_heads(self) -> range:
        """Those of this rank's query heads, so a KV head is copied where its group spans ranks."""
        owners = self._kv_owners()
        return range(owners[0], owners[-1] + 1) if owners else range(0)

    @property
    def kv_of_head(self) -> tuple[int, ...]:
        first = self.kv_heads.start
        return tuple(owner - first for owner in self._kv_owners())

    @property
    def vocabulary(self) -> Partition:
        return Partition(self.config.vocab_size, self.tp, _VOCABULARY_UNIT)

    @property
    def ffn_chunk(self) -> int:
        """MLP columns that are summed together. It fixes the bits, so it ignores the degree.

        Long chunks are faster; ten or more keep the shards even.
        """
        return next((n for n in (256, 128, 64) if 10 * n <= self.config.ffn_hidden_size), 32)

    def span(self, axis: str) -> range:
        config, size = self.config, self.config.head_size
        match axis:
            case "heads" | "kv_heads":
                heads = self.heads if axis == "heads" else self.kv_heads
                return range(heads.start * size, heads.stop * size)
            case "ffn":
                return Partition(config.ffn_hidden_size, self.tp, self.ffn_chunk)[self.rank]
            case "vocabulary":
                return self.vocabulary[self.rank]
        whole = {"hidden": config.hidden_size, "head": size, "positions": config.max_positions}
        return range(whole[axis])

    def holds(self, name: str) -> bool:
        """Whether the canonical tensor belongs to this pipeline stage."""
        module, index, *_ = name.split(".")
        if module == "layers":
            return int(index) in self.layers
        if module == "word_embeddings":
            return self.first_stage or (self.last_stage and self.config.tied_head)
        return self.first_stage if module == "position_embeddings" else self.last_stage

    def index(self, spec: TensorSpec) -> tuple[slice, ...]:
        return tuple(slice(span.start, span.stop) for span in map(self.span, spec.axes))

    def _kv_owners(self) -> list[int]:
        group = self.config.num_attention_heads // self.config.num_kv_heads
        return [head // group for head in self.heads]


class ShardReader:
    """Reads a shard's slices of a checkpoint, and nothing else."""

    def __init__(self, tensors: Mapping[str, StoredTensor], shard: Shard) -> None:
        self.shard = shard
        self._tensors, self._specs = tensors, canonical_tensors(shard.config)

    def read(self, name: str) -> Array:
        return self._tensors[name][self.shard.index(self._specs[name])]

    def weight(self, module: str) -> Weight:
        name = f"{module}.weight"
        stored = self.read(name)
        return stored if isinstance(stored, Weight) else Weight("float", stored)

    def bias(self, module: str) -> Array | None:
        return self.read(f"{module}.bias") if f"{module}.bias" in self._specs else None
