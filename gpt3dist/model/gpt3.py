"""One rank's part of the whole model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gpt3dist.model import inputs, weights
from gpt3dist.model.inference import InferenceParams
from gpt3dist.model.layout import Shard, ShardReader, StoredTensor
from gpt3dist.model.rope import RopeTable, rope_table
from gpt3dist.model.transformer import GPT3Norm, GPT3ParallelTransformerLayer, Stream
from gpt3dist.ops.interface import Backend, Batch, Group, Rotation, Rows
from gpt3dist.ops.plan import pages_for
from gpt3dist.ops.reference.dense import DenseBatch
from gpt3dist.parallel.cross_entropy import IGNORED, vocab_parallel_cross_entropy
from gpt3dist.parallel.differentiable import Arithmetic, DifferentiableOps
from gpt3dist.parallel.dropout import shared_seed
from gpt3dist.parallel.layers import Stored, VocabParallelEmbedding
from gpt3dist.parallel.mappings import gather_from_ranks
from gpt3dist.parallel.partition import Partition


class GPT3Output(NamedTuple):
    logits: Tensor  # [batch, length, vocabulary] fp32
    loss: Tensor | None
    hidden_states: tuple[Tensor, ...] | None  # each layer's input, then the final norm's output


class GPT3Embedding(nn.Module):
    def __init__(self, ops: Backend, group: Group, reader: ShardReader) -> None:
        super().__init__()
        config = reader.shard.config
        self.word_embeddings = _vocabulary(
            ops, group, reader, "word_embeddings", head=config.tied_head
        )
        self.position_embeddings = (
            None if config.rope else ops.table(reader.weight("position_embeddings"), head=False)
        )

    def forward(self, batch: Batch, ops: Backend, words: Rows | None = None) -> Stream:
        if words is None:
            words = self.word_embeddings(batch, ops)
        if self.position_embeddings is None:
            return words, None, None
        return words, None, ops.position_embedding(batch, self.position_embeddings)


class GPT3Model(nn.Module):
    """`step` serves the engine on any back end, and `forward` is the torch module's.

    Every rank of the group makes the same calls with the same arguments.
    """

    sequence_parallel = False  # split the rows of the residual stream over the ranks
    activation_checkpointing = False  # keep each layer's input only, and recompute the rest
    jit_fusion = True  # compile the element-wise fusions when training

    def __init__(
        self,
        shard: Shard,
        tensors: Mapping[str, StoredTensor],
        ops: Backend,
        group: Group,
        step_rows: int = 0,
    ) -> None:
        """Reads this shard's slices of the canonical `tensors` into the back end `ops`.

        `step_rows` is the most rows that one of the engine's plans can have.
        """
        super().__init__()
        config, reader = shard.config, ShardReader(tensors, shard)
        self.config, self.shard, self.ops, self.group = config, shard, ops, group
        self.rope_table, self.rotation = None, None
        if config.rope:
            self.rope_table = RopeTable(config.rope, config.max_positions, step_rows, ops.device)
            self.rotation = Rotation(self.rope_table.entries, config.rope.interleaved)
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
                name = "word_embeddings" if config.tied_head else "head"
                self.output_layer = _vocabulary(ops, group, reader, name, head=True)

    def extend_rope_table(self, length: int) -> None:
        """Make sure that the RoPE table, if there is one, covers sequences of `length` tokens."""
        if self.rope_table:
            self.rope_table.extend(length)

    def step(
        self,
        batch: Batch,
        receive: Callable[[Tensor], None] | None = None,
        send: Callable[[Tensor], None] | None = None,
    ) -> Rows | None:
        """Logits of the output rows; an inner pipeline stage passes its stream on instead."""
        stream: Stream
        if receive is None:
            stream = self.embedding(batch, self.ops)
        else:
            stream = self.ops.receive(batch, self.config.hidden_size, receive), None, None
        for layer in self.layers:
            stream = layer(stream, batch, self.ops, send is None and layer is self.layers[-1])
        if send is not None:
            self.ops.send(_total(stream, self.ops), send)
            return None
        return self.output_layer.logits(self.final_layernorm(stream, self.ops)[0], self.ops)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        labels: Tensor | None = None,
        prompts_len: Tensor | Sequence[int] | None = None,
        inputs_len: Tensor | Sequence[int] | None = None,
        output_hidden_states: bool = False,
        parallel_output: bool = False,
    ) -> GPT3Output:
        """Run `input_ids` [batch, length] or `inputs_embeds` [batch, length, hidden].

        `attention_mask` is [batch, keys] with 0 for padding, as in transformers, or Megatron's
        boolean [batch or 1, 1, length, keys], where True hides a key.
        `labels[i, j]` is the token after `input_ids[i, j]`, or -100; see `inputs.kept_labels`.
        With `inference_params` the tokens follow those that it holds and are added to them,
        without gradients or dropout.
        With `parallel_output` the logits are those of this rank's part of the vocabulary.
        """
        device = self._float_weight().device
        batch = inputs.dense_batch(
            self.config,
            device,
            input_ids,
            inputs_embeds,
            attention_mask,
            position_ids,
            inference_params,
        )
        labels = inputs.kept_labels(batch, labels, prompts_len, inputs_len)
        batch = self._with_rope(batch)
        with torch.set_grad_enabled(torch.is_grad_enabled() and inference_params is None):
            logits, states = self._run(batch, inputs_embeds, output_hidden_states)
        loss = None
        if labels is not None:
            losses = vocab_parallel_cross_entropy(logits, labels, self.group)
            loss = losses.sum() / (labels != IGNORED).sum().clamp_min(1)
        if not parallel_output:
            logits = gather_from_ranks(logits, self.group, self.shard.vocabulary.sizes, 2)
        if inference_params is not None:
            inference_params.advance(batch.size, batch.length)
        return GPT3Output(logits, loss, states or None)

    def inference_params(self, max_batch_size: int, max_sequence_length: int) -> InferenceParams:
        """Empty KV memory for incremental decoding with `forward`."""
        if max_batch_size < 1 or not 1 <= max_sequence_length <= self.config.max_positions:
            raise ValueError(
                f"max_batch_size must be positive and max_sequence_length from 1 to "
                f"{self.config.max_positions}, not {max_batch_size} and {max_sequence_length}"
            )
        pages = max_batch_size * pages_for(max_sequence_length)
        ops = DifferentiableOps(self.group, self._float_weight())
        return InferenceParams(self.shard, ops, pages, max_batch_size)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the norm of the whole model's gradient, and return that norm.

        torch's own function would see one shard, and let the ranks' shared weights drift apart.
        """
        norm = weights.gradient_norm(self, self.shard, self.group)
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return norm

    def _with_rope(self, batch: DenseBatch) -> DenseBatch:
        """As in transformers, a call's last position chooses the frequencies of all its rows."""
        rope, length = self.config.rope, int(batch.positions.max()) + 1
        if rope is None or length <= (rope.switch_length or length):
            self.extend_rope_table(length)
            return batch
        cached_length = length - batch.length
        if rope.kind == "longrope" and batch.past and cached_length <= (rope.switch_length or 0):
            raise ValueError(
                f"longrope changes its frequencies after {rope.switch_length} tokens, so the keys "
                "in inference_params are out of date: set its sequence_len_offset to 0 and pass "
                "the whole sequences"
            )
        positions, rows = batch.positions.cpu().unique(return_inverse=True)
        entries = rope_table(rope, positions.tolist(), length)[rows]
        return replace(batch, rope_entries=entries.to(batch.positions.device))

    def _run(
        self, batch: DenseBatch, embeds: Tensor | None, keep_states: bool
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """This rank's logits, and the hidden states if they are wanted."""
        shape = batch.size, batch.length
        split = self.sequence_parallel and self.group.size > 1
        rows = Partition(len(batch.positions), self.group.size).sizes if split else None
        arithmetic = self._arithmetic() if self.training and batch.cache is None else Arithmetic()
        ops_of = partial(DifferentiableOps, self.group, self._float_weight(), rows, arithmetic)

        def run_layer(index: int, x: Tensor) -> Tensor:
            ops = ops_of(block=index + 1)
            return _total(self.layers[index]((x, None, None), batch, ops), ops)

        ops = ops_of(block=0)
        words = None if embeds is None else ops.scatter_rows(embeds.to(ops.device).flatten(0, 1))
        words, _, positions = self.embedding(batch, ops, words)
        x, states = ops.embedding_dropout(words, positions), []
        for index in range(len(self.layers)):
            if keep_states:
                states.append(x)
            if self.activation_checkpointing and torch.is_grad_enabled():
                x = checkpoint(run_layer, index, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = run_layer(index, x)
        x, _ = self.final_layernorm((x, None, None), ops)
        if keep_states:
            states.append(x)
        logits = ops.linear(x, self.output_layer.weight, None, None).float().unflatten(0, shape)
        return logits, tuple(ops.gather_rows(state).unflatten(0, shape) for state in states)

    def _arithmetic(self) -> Arithmetic:
        config = self.config
        for name in ("hidden_dropout", "attention_dropout"):
            if not 0 <= getattr(config, name) < 1:
                raise ValueError(f"{name} must be in [0, 1), not {getattr(config, name)}")
        random = config.hidden_dropout or config.attention_dropout
        return Arithmetic(
            hidden_dropout=config.hidden_dropout,
            attention_dropout=config.attention_dropout,
            seed=shared_seed(self.group, self._float_weight().device) if random else 0,
            heads=self.shard.heads,
            fp32_scores=False,
            query_key_layer_scaling=config.query_key_layer_scaling,
            fp32_residual=config.fp32_residual,
            jit=self.jit_fusion and torch.is_grad_enabled(),
        )

    def _float_weight(self) -> Tensor:
        """A weight that shows the model's present type and device, if `forward` can run."""
        if self.ops.name != "torch" or self.ops.quantize or self.shard.pp > 1:
            raise ValueError(
                "forward needs float weights on the torch back end in one pipeline stage; "
                "load the model with GPT3Model.from_pretrained"
            )
        return self.output_layer.weight


def _total(stream: Stream, ops: Backend) -> Rows:
    update, bias, residual = stream
    return ops.add_norm(update, bias, residual, None)[1]


def _vocabulary(
    ops: Backend, group: Group, reader: ShardReader, name: str, *, head: bool
) -> VocabParallelEmbedding:
    config = reader.shard.config
    stored = Stored(ops, [reader.weight(name)], chunk=reader.shard.vocabulary.unit, head=head)
    return VocabParallelEmbedding(
        config.vocab_size, config.hidden_size, tp_group=group, stored=stored
    )
