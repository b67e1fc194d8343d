"""The blocks of the transformer.

Each takes the operators of the current call: the back end's own when generating, and their
differentiable forms in `GPT3Model.forward`.
"""

import numpy as np
from torch import Tensor, nn

from gpt3dist.model.layout import Shard, ShardReader
from gpt3dist.ops.interface import (
    Attention,
    Backend,
    Batch,
    Group,
    Norm,
    Rotation,
    Rows,
)
from gpt3dist.ops.weight import to_numpy
from gpt3dist.parallel.layers import ColumnParallelLinear, RowParallelLinear, Stored
from gpt3dist.parallel.mappings import CopiedHeads

# The stream between blocks: an update, its bias and the residual, which the next norm adds up.
Stream = tuple[Rows, Tensor | None, Rows | None]


class GPT3Norm(nn.Module):
    """LayerNorm or RMSNorm, fused with the bias-dropout-add before it."""

    def __init__(self, ops: Backend, reader: ShardReader, name: str) -> None:
        super().__init__()
        self.config = reader.shard.config
        self.weight = ops.vector(reader.read(f"{name}.weight"))
        bias = reader.bias(name)
        self.bias = None if bias is None else ops.vector(bias)

    @property
    def spec(self) -> Norm:
        rms = self.config.normalization == "rmsnorm"
        return Norm(self.weight, self.bias, self.config.norm_epsilon, rms)

    def forward(self, stream: Stream, ops: Backend) -> tuple[Rows, Rows]:
        """The next block's input and its residual."""
        normed, total = ops.add_norm(*stream, self.spec)
        return normed, normed if self.config.post_layernorm_residual else total


class GPT3ParallelAttention(nn.Module):
    def __init__(
        self, ops: Backend, group: Group, reader: ShardReader, layer: int, rotation: Rotation | None
    ) -> None:
        super().__init__()
        shard, config, name = reader.shard, reader.shard.config, f"layers.{layer}.attention"
        hidden, size = config.hidden_size, config.head_size
        self.query_key_value = ColumnParallelLinear(
            hidden,
            (config.num_attention_heads + 2 * config.num_kv_heads) * size,
            tp_group=group,
            stored=_read(ops, reader, f"{name}.query", f"{name}.key", f"{name}.value")._replace(
                copied=_copied_heads(shard)
            ),
        )
        self.dense = _row(
            ops, group, reader, f"{name}.dense", config.num_attention_heads * size, chunk=size
        )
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

    def forward(
        self, x: Rows, batch: Batch, ops: Backend, outputs_only: bool
    ) -> tuple[Rows, Tensor | None]:
        qkv, _ = self.query_key_value(x, ops)
        return self.dense(ops.attention(batch, qkv, self.spec, outputs_only), ops)


class GPT3ParallelMLP(nn.Module):
    def __init__(self, ops: Backend, group: Group, reader: ShardReader, layer: int) -> None:
        super().__init__()
        shard, config, name = reader.shard, reader.shard.config, f"layers.{layer}.mlp"
        inputs = [f"{name}.gate", f"{name}.up"] if config.activation == "swiglu" else [f"{name}.up"]
        self.dense_h_to_4h = ColumnParallelLinear(
            config.hidden_size,
            len(inputs) * config.ffn_hidden_size,
            tp_group=group,
            stored=_read(ops, reader, *inputs)._replace(activation=config.activation),
        )
        self.dense_4h_to_h = _row(
            ops, group, reader, f"{name}.down", config.ffn_hidden_size, chunk=shard.ffn_chunk
        )

    def forward(self, x: Rows, ops: Backend) -> tuple[Rows, Tensor | None]:
        inner, _ = self.dense_h_to_4h(x, ops)
        return self.dense_4h_to_h(inner, ops)


class GPT3ParallelTransformerLayer(nn.Module):
    def __init__(
        self, ops: Backend, group: Group, reader: ShardReader, layer: int, rotation: Rotation | None
    ) -> None:
        super().__init__()
        self.input_layernorm = GPT3Norm(ops, reader, f"layers.{layer}.input_norm")
        self.self_attention = GPT3ParallelAttention(ops, group, reader, layer, rotation)
        self.post_attention_layernorm = GPT3Norm(ops, reader, f"layers.{layer}.post_attention_norm")
        self.mlp = GPT3ParallelMLP(ops, group, reader, layer)

    def forward(
        self, stream: Stream, batch: Batch, ops: Backend, outputs_only: bool = False
    ) -> Stream:
        """With `outputs_only`, rows whose logits nobody wants stop once their KV is written."""
        x, residual = self.input_layernorm(stream, ops)
        update, bias = self.self_attention(x, batch, ops, outputs_only)
        if outputs_only:
            residual = ops.take_outputs(batch, residual)
        x, residual = self.post_attention_layernorm((update, bias, residual), ops)
        update, bias = self.mlp(x, ops)
        return update, bias, residual


def _read(ops: Backend, reader: ShardReader, *names: str) -> Stored:
    biases = [to_numpy(bias) for bias in map(reader.bias, names) if bias is not None]
    return Stored(
        ops, [reader.weight(name) for name in names], np.concatenate(biases) if biases else None
    )


def _row(
    ops: Backend, group: Group, reader: ShardReader, name: str, inputs: int, chunk: int
) -> RowParallelLinear:
    """Its bias is returned, to be added once together with the residual."""
    return RowParallelLinear(
        inputs,
        reader.shard.config.hidden_size,
        tp_group=group,
        skip_bias_add=True,
        stored=_read(ops, reader, name)._replace(chunk=chunk),
    )


def _copied_heads(shard: Shard) -> CopiedHeads | None:
    """None if every key-value head is on one rank only."""
    config = shard.config
    held = sum(len(Shard(config, shard.tp, rank).kv_heads) for rank in range(shard.tp))
    if held == config.num_kv_heads:
        return None
    return CopiedHeads(shard.span("kv_heads"), config.num_kv_heads * config.head_size)
