"""The blocks of the transformer."""

import torch
from torch import Tensor, nn

from gpt3dist.model.layout import ShardReader
from gpt3dist.ops.interface import (
    Activation,
    Attention,
    Backend,
    Batch,
    Group,
    Norm,
    Rotation,
    Rows,
)
from gpt3dist.parallel.layers import ColumnParallelLinear, RowParallelLinear

# The stream between blocks: an update, its bias and the residual, which the next norm adds up.
Stream = tuple[Rows, Tensor | None, Rows | None]


class GPT3Norm(nn.Module):
    """LayerNorm or RMSNorm, fused with the bias-dropout-add before it."""

    def __init__(self, ops: Backend, reader: ShardReader, name: str) -> None:
        super().__init__()
        self.ops, self.config = ops, reader.shard.config
        self.weight = ops.vector(reader.read(f"{name}.weight"))
        bias = reader.bias(name)
        self.bias = None if bias is None else ops.vector(bias)

    @property
    def spec(self) -> Norm:
        rms = self.config.normalization == "rmsnorm"
        return Norm(self.weight, self.bias, self.config.norm_epsilon, rms)

    def forward(self, stream: Stream) -> tuple[Rows, Rows]:
        """The next block's input and its residual."""
        normed, total = self.ops.add_norm(*stream, self.spec)
        return normed, normed if self.config.post_layernorm_residual else total


class GPT3ParallelAttention(nn.Module):
    def __init__(
        self, ops: Backend, group: Group, reader: ShardReader, layer: int, rotation: Rotation | None
    ) -> None:
        super().__init__()
        shard, config, name = reader.shard, reader.shard.config, f"layers.{layer}.attention"
        self.ops = ops
        self.query_key_value = _column(
            ops, group, reader, [f"{name}.query", f"{name}.key", f"{name}.value"]
        )
        self.dense = _row(ops, group, reader, f"{name}.dense", config.head_size)
        self.query_norm = GPT3Norm(ops, reader, f"{name}.query_norm") if config.qk_norm else None
        self.key_norm = GPT3Norm(ops, reader, f"{name}.key_norm") if config.qk_norm else None
        self.spec = Attention(
            layer=layer - shard.layers.start,
            head_size=config.head_size,
            kv_of_head=shard.kv_of_head,
            scale=config.score_scale(layer),
            window=config.sliding_windows[layer] if config.sliding_windows else 0,
            rotation=rotation,
            query_norm=self.query_norm.spec if self.query_norm else None,
            key_norm=self.key_norm.spec if self.key_norm else None,
        )

    def forward(self, x: Rows, batch: Batch, outputs_only: bool) -> tuple[Rows, Tensor | None]:
        qkv = self.query_key_value(x)
        return self.dense(self.ops.attention(batch, qkv, self.spec, outputs_only))


class GPT3ParallelMLP(nn.Module):
    def __init__(self, ops: Backend, group: Group, reader: ShardReader, layer: int) -> None:
        super().__init__()
        activation, name = reader.shard.config.activation, f"layers.{layer}.mlp"
        inputs = [f"{name}.gate", f"{name}.up"] if activation == "swiglu" else [f"{name}.up"]
        self.dense_h_to_4h = _column(ops, group, reader, inputs, activation)
        self.dense_4h_to_h = _row(ops, group, reader, f"{name}.down", reader.shard.ffn_chunk)

    def forward(self, x: Rows) -> tuple[Rows, Tensor | None]:
        return self.dense_4h_to_h(self.dense_h_to_4h(x))


class GPT3ParallelTransformerLayer(nn.Module):
    def __init__(
        self, ops: Backend, group: Group, reader: ShardReader, layer: int, rotation: Rotation | None
    ) -> None:
        super().__init__()
        self.ops = ops
        self.input_layernorm = GPT3Norm(ops, reader, f"layers.{layer}.input_norm")
        self.self_attention = GPT3ParallelAttention(ops, group, reader, layer, rotation)
        self.post_attention_layernorm = GPT3Norm(ops, reader, f"layers.{layer}.post_attention_norm")
        self.mlp = GPT3ParallelMLP(ops, group, reader, layer)

    def forward(self, stream: Stream, batch: Batch, outputs_only: bool = False) -> Stream:
        """With `outputs_only`, rows whose logits nobody wants stop once their KV is written."""
        x, residual = self.input_layernorm(stream)
        update, bias = self.self_attention(x, batch, outputs_only)
        if outputs_only:
            residual = self.ops.take_outputs(batch, residual)
        x, residual = self.post_attention_layernorm((update, bias, residual))
        update, bias = self.mlp(x)
        return update, bias, residual


def _column(
    ops: Backend,
    group: Group,
    reader: ShardReader,
    names: list[str],
    activation: Activation | None = None,
) -> ColumnParallelLinear:
    biases = [bias for bias in map(reader.bias, names) if bias is not None]
    weights = [reader.weight(name) for name in names]
    return ColumnParallelLinear(
        ops, group, weights, torch.cat(biases) if biases else None, activation
    )


def _row(
    ops: Backend, group: Group, reader: ShardReader, name: str, chunk: int
) -> RowParallelLinear:
    return RowParallelLinear(ops, group, reader.weight(name), reader.bias(name), chunk)
