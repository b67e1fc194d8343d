"""One rank's part of the whole model."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from gpt3dist.model.layout import Shard, ShardReader, StoredTensor
from gpt3dist.model.rope import rope_table
from gpt3dist.model.transformer import GPT3Norm, GPT3ParallelTransformerLayer, Stream
from gpt3dist.ops.interface import Backend, Batch, Group, Rotation, Rows
from gpt3dist.parallel.layers import VocabParallelEmbedding

_ROPE_BLOCK = 1024  # positions added to the table at a time


class GPT3Embedding(nn.Module):
    def __init__(self, ops: Backend, group: Group, reader: ShardReader) -> None:
        super().__init__()
        shard, config = reader.shard, reader.shard.config
        self.ops = ops
        self.word_embeddings = VocabParallelEmbedding(
            ops,
            group,
            reader.weight("word_embeddings"),
            shard.vocabulary,
            head=config.tied_head and shard.last_stage,
        )
        self.position_embeddings = (
            None if config.rope else ops.table(reader.weight("position_embeddings"), head=False)
        )

    def forward(self, batch: Batch) -> Stream:
        words = self.word_embeddings(batch)
        if self.position_embeddings is None:
            return words, None, None
        return words, None, self.ops.position_embedding(batch, self.position_embeddings)


class GPT3Model(nn.Module):
    def __init__(
        self, shard: Shard, tensors: Mapping[str, StoredTensor], ops: Backend, group: Group
    ) -> None:
        """Reads this shard's slices of the canonical `tensors` into the back end `ops`."""
        super().__init__()
        config, reader = shard.config, ShardReader(tensors, shard)
        self.config, self.shard, self.ops, self.group = config, shard, ops, group
        self.rotation, self._rotated = None, 0
        if config.rope:
            table = torch.empty(config.max_positions, 2, config.rope.dims // 2, device=ops.device)
            self.rotation = Rotation(table, config.rope.interleaved)
        if shard.first_stage:
            self.embedding = GPT3Embedding(ops, group, reader)
        self.layers = nn.ModuleList(
            GPT3ParallelTransformerLayer(ops, group, reader, layer, self.rotation)
            for layer in shard.layers
        )
        if shard.last_stage:
            self.final_layernorm = GPT3Norm(ops, reader, "final_norm")
            if config.tied_head and shard.first_stage:
                self.output_layer = self.embedding.word_embeddings
            else:
                weight = reader.weight("word_embeddings" if config.tied_head else "head")
                self.output_layer = VocabParallelEmbedding(
                    ops, group, weight, shard.vocabulary, head=True
                )
        self.reach(1)

    def reach(self, length: int) -> None:
        """Fill the RoPE table for sequences of `length` tokens. Unused positions cost nothing."""
        while self.config.rope and self.rotation and self._rotated < length:
            block = range(self.config.max_positions)[self._rotated :][:_ROPE_BLOCK]
            self.rotation.table[block.start : block.stop] = rope_table(self.config.rope, block)
            self._rotated += _ROPE_BLOCK

    def step(
        self,
        batch: Batch,
        receive: Callable[[Tensor], None] | None = None,
        send: Callable[[Tensor], None] | None = None,
    ) -> Rows | None:
        """Logits of the output rows; an inner pipeline stage passes its stream on instead."""
        stream: Stream
        if receive is None:
            stream = self.embedding(batch)
        else:
            stream = self.ops.receive(batch, self.config.hidden_size, receive), None, None
        for layer in self.layers:
            stream = layer(stream, batch, outputs_only=send is None and layer is self.layers[-1])
        if send is not None:
            self.ops.send(self.ops.add_norm(*stream, None)[1], send)
            return None
        return self.output_layer.logits(self.final_layernorm(stream)[0])
