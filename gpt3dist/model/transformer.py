"""The forward pass, written once for generation and training.

Blocks are plain objects that call `ops`: a back end's operators when generating, and their
differentiable forms in training.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

from gpt3dist.model import spec as specs
from gpt3dist.model.adapters import Adapters
from gpt3dist.model.alibi import shard_alibi
from gpt3dist.model.experts import ParallelExperts
from gpt3dist.model.key_bias import without_large_key_bias
from gpt3dist.model.layout import Parameters, Shard, StoredTensor, load_weights
from gpt3dist.model.rope import RopeConfig, RopeTable
from gpt3dist.ops.interface import (
    Activation,
    Attention,
    Backend,
    Batch,
    Group,
    Head,
    HeadsNorm,
    Norm,
    Rows,
)
from gpt3dist.ops.weight import Array


class Stream(NamedTuple):
    """The residual stream, `(update + bias) * scale + residual`. The next norm fuses all that."""

    update: Rows
    bias: Array | None = None
    residual: Rows | None = None
    scale: float = 1.0

    def add_norm(self, norm: Norm | None, ops: Backend) -> tuple[Rows, Rows]:
        return ops.add_norm(self.update, self.bias, self.residual, norm, self.scale)

    def total(self, ops: Backend) -> Rows:
        return self.add_norm(None, ops)[1]


class Transformer:
    """One rank's shard. Every rank of `group` makes the same calls with the same arguments."""

    def __init__(
        self,
        shard: Shard,
        weights: Mapping[str, Parameters],
        ops: Backend,
        group: Group,
        rope_tables: Mapping[RopeConfig, RopeTable],
    ) -> None:
        self.shard, self.weights, self.ops, self.group = shard, weights, ops, group
        self.rope_tables = rope_tables
        self.adapters = Adapters(shard, ops)
        self.alibi = shard_alibi(shard, ops) if shard.config.alibi else None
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
        config = shard.config
        ropes = filter(None, (config.rope, config.window_rope))
        tables = {rope: RopeTable(rope, config.max_positions, step_rows, ops) for rope in ropes}
        return cls(shard, load_weights(shard, tensors, ops), ops, group, tables)

    def norm(self, path: str) -> Norm | None:
        """The norm at `path`, if the model has one there."""
        spec, parameters = specs.norm_spec(self.shard.config), self.weights.get(path)
        return Norm(*parameters, spec.epsilon, spec.rms) if parameters else None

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
        x, _ = stream.add_norm(self.norm(specs.FINAL_NORM), ops)
        return self.logits(self._project(x, specs.PROJECT_OUT, outputs_only=True))

    def embed(self, batch: Batch) -> Stream:
        stream = self.embedding_terms(batch)
        if norm := self.norm(specs.EMBEDDING_NORM):
            return Stream(self.ops.normalize(stream.total(self.ops), None, norm))
        return stream

    def embedding_terms(self, batch: Batch) -> Stream:
        words = self._project(self.embed_words(batch), specs.PROJECT_IN, outputs_only=False)
        table = self.weights.get(specs.POSITION_EMBEDDINGS)
        positions = self.ops.position_embedding(batch, table.weight) if table else None
        return Stream(words, None, positions, self.shard.config.embedding_multiplier)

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
        config, sizes = self.shard.config, self.shard.vocabulary.sizes
        after = Head(head.bias, config.logit_multiplier, config.logit_softcap)
        return self.ops.logits(x, head.weight, self.group, sizes, after)

    def _project(self, x: Rows, path: str, outputs_only: bool) -> Rows:
        if not (linear := self.weights.get(path)):
            return x
        if bank := self.adapters.bank(path):
            return self.ops.lora_linear(x, *linear, None, bank, outputs_only)
        return self.ops.partial_linear(x, linear.weight)


class TransformerLayer:
    """Attention and the MLP, in one of the layouts that `config.Residual` lists."""

    def __init__(self, model: Transformer, index: int) -> None:
        path = f"layers.{index}"
        self.index = index - model.shard.layers.start  # within this pipeline stage
        self.spec = spec = specs.layer_spec(model.shard.config, index)
        self.input_norm = model.norm(f"{path}.input_layernorm")
        self.attention = ParallelAttention(
            model, spec.attention, f"{path}.self_attention", self.index
        )
        self.attention_output_norm = model.norm(f"{path}.attention_output_layernorm")
        self.mlp_norm = model.norm(f"{path}.post_attention_layernorm")
        self.mlp = (
            ParallelExperts(model.weights, model.group, spec.mlp, f"{path}.mlp")
            if isinstance(spec.mlp, specs.ExpertsSpec)
            else ParallelMLP(model, spec.mlp, f"{path}.mlp")
        )
        self.mlp_output_norm = model.norm(f"{path}.mlp_output_layernorm")

    def __call__(self, stream: Stream, batch: Batch, ops: Backend, outputs_only: bool) -> Stream:
        """With `outputs_only`, rows whose logits nobody wants stop once their KV is written."""
        x, residual = self._add_norm(stream, self.input_norm, ops)
        output = self.attention(x, batch, ops, outputs_only)
        if outputs_only:
            residual = ops.take_outputs(batch, residual)
        stream = self._join(*output, residual, self.attention_output_norm, ops)
        if self.spec.residual == "parallel_shared_norm":
            x, residual = ops.take_outputs(batch, x) if outputs_only else x, stream.total(ops)
        elif self.spec.residual == "parallel":
            x, residual = Stream(residual).add_norm(self.mlp_norm, ops)[0], stream.total(ops)
        else:
            x, residual = self._add_norm(stream, self.mlp_norm, ops)
        return self._join(*self.mlp(x, ops, outputs_only), residual, self.mlp_output_norm, ops)

    def _add_norm(self, stream: Stream, norm: Norm | None, ops: Backend) -> tuple[Rows, Rows]:
        """A sublayer's input and its residual."""
        normed, total = stream.add_norm(norm, ops)
        return normed, normed if self.spec.normed_residual else total

    def _join(
        self, update: Rows, bias: Array | None, residual: Rows, norm: Norm | None, ops: Backend
    ) -> Stream:
        """The stream after a sublayer, whose output is `update + bias`."""
        stream = Stream(update, bias, residual, self.spec.residual_multiplier)
        if norm is None:
            return stream
        if self.spec.residual == "post_norm":
            return Stream(ops.normalize(stream.total(ops), None, norm))
        return stream._replace(update=ops.normalize(update, bias, norm), bias=None)


class ParallelAttention:
    def __init__(
        self, model: Transformer, spec: specs.AttentionSpec, path: str, layer: int
    ) -> None:
        self.group, self.clip = model.group, spec.clip
        shard, config, weights = model.shard, model.shard.config, model.weights
        self.qkv = ColumnParallel(model, f"{path}.query_key_value")
        self.qkv.bias = without_large_key_bias(self.qkv.bias, spec, shard, model.ops)
        self.dense = RowParallel(model, f"{path}.dense")
        self.gate = ColumnParallel(model, f"{path}.output_gate") if spec.output_gate else None
        query_norm, key_norm = model.norm(f"{path}.query_norm"), model.norm(f"{path}.key_norm")
        self.heads_norm = None
        if spec.heads_norm and query_norm and key_norm:
            self.heads_norm = HeadsNorm(
                query=query_norm,
                key=key_norm,
                head_size=config.head_size,
                heads=shard.heads,
                kv_heads=shard.kv_heads,
                copied_kv_heads=shard.copied_kv_heads,
                total_heads=config.num_attention_heads,
                total_kv_heads=config.num_kv_heads,
            )
        kv_layer, kv_group = shard.kv_places[layer]
        self.core = Attention(
            layer=kv_layer,
            kv_group=kv_group,
            head_size=config.head_size,
            kv_of_head=shard.kv_of_head,
            scale=spec.scale,
            window=spec.window,
            rotation=model.rope_tables[spec.rope].rotation if spec.rope else None,
            query_norm=query_norm if spec.qk_norm else None,
            key_norm=key_norm if spec.qk_norm else None,
            softcap=spec.softcap,
            alibi=model.alibi if spec.alibi else None,
            sinks=weights[f"{path}.sinks"].weight if spec.sinks else None,
        )

    def __call__(
        self, x: Rows, batch: Batch, ops: Backend, outputs_only: bool
    ) -> tuple[Rows, Array | None]:
        qkv = self.qkv(x, ops, outputs_only=False)
        if self.heads_norm:
            qkv = ops.norm_across_heads(qkv, self.heads_norm, self.group)
        if self.clip:
            qkv = ops.clamp(qkv, self.clip)
        gate = None
        if self.gate:
            gate = self.gate(ops.take_outputs(batch, x) if outputs_only else x, ops, outputs_only)
        context = ops.attention(batch, qkv, self.core, outputs_only, gate)
        return self.dense(context, ops, outputs_only)


class ParallelMLP:
    def __init__(self, model: Transformer, spec: specs.MLPSpec, path: str) -> None:
        self.up = ColumnParallel(model, f"{path}.dense_h_to_4h", spec.activation)
        self.down = RowParallel(model, f"{path}.dense_4h_to_h")

    def __call__(self, x: Rows, ops: Backend, outputs_only: bool) -> tuple[Rows, Array | None]:
        return self.down(self.up(x, ops, outputs_only), ops, outputs_only)


class ColumnParallel:
    """With `outputs_only`, `x` holds only the step's output rows, whose adapters then apply."""

    def __init__(self, model: Transformer, path: str, activation: Activation | None = None) -> None:
        self.weight, self.bias = model.weights[path]
        self.path, self.adapters, self.activation = path, model.adapters, activation

    def __call__(self, x: Rows, ops: Backend, outputs_only: bool) -> Rows:
        if bank := self.adapters.bank(self.path):
            return ops.lora_linear(x, self.weight, self.bias, self.activation, bank, outputs_only)
        return ops.linear(x, self.weight, self.bias, self.activation)


class RowParallel:
    def __init__(self, model: Transformer, path: str) -> None:
        self.weight, self.bias = model.weights[path]
        self.path, self.adapters, self.group = path, model.adapters, model.group

    def __call__(self, x: Rows, ops: Backend, outputs_only: bool) -> tuple[Rows, Array | None]:
        """The all-reduced matmul, and its bias, which is added once together with the residual."""
        if bank := self.adapters.bank(self.path):
            return ops.lora_row_parallel(x, self.weight, bank, self.group, outputs_only), self.bias
        return ops.row_parallel(x, self.weight, self.group), self.bias
