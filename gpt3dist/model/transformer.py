"""The forward pass, written once for generation and training.

Blocks are plain objects that call `ops`: a back end's operators when generating, and their
differentiable forms in training.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from gpt3dist.model import spec as specs
from gpt3dist.model.layout import Parameters, Shard, StoredTensor, load_weights
from gpt3dist.model.rope import RopeTable
from gpt3dist.ops.interface import Attention, Backend, Batch, Group, Norm, Rows
from gpt3dist.ops.weight import Array


class Stream(NamedTuple):
    """The residual stream, `(update + bias) + residual`. The next norm fuses the additions."""

    update: Rows
    bias: Array | None = None
    residual: Rows | None = None

    def total(self, ops: Backend) -> Rows:
        return ops.add_norm(*self, None)[1]


class Transformer:
    """One rank's shard. Every rank of `group` makes the same calls with the same arguments."""

    def __init__(
        self,
        shard: Shard,
        weights: Mapping[str, Parameters],
        ops: Backend,
        group: Group,
        rope_table: RopeTable | None,
    ) -> None:
        self.shard, self.weights, self.ops, self.group = shard, weights, ops, group
        self.rope_table = rope_table
        self.layers = [TransformerLayer(self, index) for index in shard.layers]

    @classmethod
    def load(
        cls,
        shard: Shard,
        tensors: Mapping[str, StoredTensor],
        ops: Backend,
        group: Group,
        step_rows: int = 0,
    ) -> Self:
        """Read the shard's slices of canonical `tensors`. A plan has at most `step_rows` rows."""
        rope, positions = shard.config.rope, shard.config.max_positions
        rope_table = RopeTable(rope, positions, step_rows, ops) if rope else None
        return cls(shard, load_weights(shard, tensors, ops), ops, group, rope_table)

    def step(
        self,
        batch: Batch,
        receive: Callable[[Array], None] | None = None,
        send: Callable[[Array], None] | None = None,
    ) -> Rows | None:
        """The logits of the batch's output rows, or None on a pipeline stage that sends on."""
        ops, config = self.ops, self.shard.config
        if receive is None:
            stream = self.embed(batch)
        else:
            stream = Stream(ops.receive(batch, config.hidden_size, receive))
        for layer in self.layers:
            outputs_only = send is None and layer is self.layers[-1]
            stream = self.run_layer(layer, stream, batch, outputs_only)
        if send is not None:
            ops.send(stream.total(ops), send)
            return None
        x, _ = ops.add_norm(*stream, _norm(specs.norm_spec(config), self.weights[specs.FINAL_NORM]))
        return self.logits(x)

    def embed(self, batch: Batch) -> Stream:
        words = self.embed_words(batch)
        if positions := self.weights.get(specs.POSITION_EMBEDDINGS):
            return Stream(words, None, self.ops.position_embedding(batch, positions.weight))
        return Stream(words)

    def embed_words(self, batch: Batch) -> Rows:
        table = self.weights[specs.WORD_EMBEDDINGS].weight
        first_id = self.shard.span("vocabulary").start
        return self.ops.reduce(self.ops.embedding(batch, table, first_id), self.group)

    def run_layer(
        self, layer: "TransformerLayer", stream: Stream, batch: Batch, outputs_only: bool
    ) -> Stream:
        """Training overrides this, for activation checkpointing."""
        return layer(stream, batch, self.ops, outputs_only)

    def logits(self, x: Rows) -> Rows:
        head = self.weights.get(specs.OUTPUT_LAYER) or self.weights[specs.WORD_EMBEDDINGS]
        return self.ops.logits(x, head.weight, self.group, self.shard.vocabulary.sizes)


class TransformerLayer:
    def __init__(self, model: Transformer, index: int) -> None:
        path, weights = f"layers.{index}", model.weights
        self.index = index - model.shard.layers.start  # within this pipeline stage
        self.spec = spec = specs.layer_spec(model.shard.config, index)
        self.input_norm = _norm(spec.norm, weights[f"{path}.input_layernorm"])
        self.attention = ParallelAttention(
            model, spec.attention, f"{path}.self_attention", self.index
        )
        self.mlp_norm = _norm(spec.norm, weights[f"{path}.post_attention_layernorm"])
        self.mlp = ParallelMLP(model, spec.mlp, f"{path}.mlp")

    def __call__(self, stream: Stream, batch: Batch, ops: Backend, outputs_only: bool) -> Stream:
        """With `outputs_only`, rows whose logits nobody wants stop once their KV is written."""
        x, residual = self._add_norm(stream, self.input_norm, ops)
        update, bias = self.attention(x, batch, ops, outputs_only)
        if outputs_only:
            residual = ops.take_outputs(batch, residual)
        x, residual = self._add_norm(Stream(update, bias, residual), self.mlp_norm, ops)
        return Stream(*self.mlp(x, ops), residual)

    def _add_norm(self, stream: Stream, norm: Norm, ops: Backend) -> tuple[Rows, Rows]:
        """A sublayer's input and its residual."""
        normed, total = ops.add_norm(*stream, norm)
        return normed, normed if self.spec.residual == "normed_residual" else total


class ParallelAttention:
    def __init__(
        self, model: Transformer, spec: specs.AttentionSpec, path: str, layer: int
    ) -> None:
        self.group, weights, norm = model.group, model.weights, spec.qk_norm
        self.qkv, self.dense = weights[f"{path}.query_key_value"], weights[f"{path}.dense"]
        self.core = Attention(
            layer=layer,
            head_size=model.shard.config.head_size,
            kv_of_head=model.shard.kv_of_head,
            scale=spec.scale,
            window=spec.window,
            rotation=model.rope_table.rotation if spec.rope and model.rope_table else None,
            query_norm=_norm(norm, weights[f"{path}.query_norm"]) if norm else None,
            key_norm=_norm(norm, weights[f"{path}.key_norm"]) if norm else None,
        )

    def __call__(
        self, x: Rows, batch: Batch, ops: Backend, outputs_only: bool
    ) -> tuple[Rows, Array | None]:
        qkv = ops.linear(x, *self.qkv, None)
        context = ops.attention(batch, qkv, self.core, outputs_only)
        return _row_parallel(context, self.dense, ops, self.group)


class ParallelMLP:
    def __init__(self, model: Transformer, spec: specs.MLPSpec, path: str) -> None:
        self.group, self.activation = model.group, spec.activation
        self.up = model.weights[f"{path}.dense_h_to_4h"]
        self.down = model.weights[f"{path}.dense_4h_to_h"]

    def __call__(self, x: Rows, ops: Backend) -> tuple[Rows, Array | None]:
        return _row_parallel(ops.linear(x, *self.up, self.activation), self.down, ops, self.group)


def _row_parallel(
    x: Rows, linear: Parameters, ops: Backend, group: Group
) -> tuple[Rows, Array | None]:
    """The all-reduced matmul, and its bias, which is added once together with the residual."""
    return ops.reduce(ops.partial_linear(x, linear.weight), group), linear.bias


def _norm(spec: specs.NormSpec, parameters: Parameters) -> Norm:
    return Norm(*parameters, spec.epsilon, spec.rms)
