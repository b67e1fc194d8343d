"""One rank's shard as a `torch.nn.Module`, with Megatron's parameter names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gpt3dist.model import spec
from gpt3dist.model.layout import Parameters, Shard, StoredTensor
from gpt3dist.model.rope import rope_table
from gpt3dist.model.transformer import Stream, Transformer, TransformerLayer
from gpt3dist.ops.interface import Group
from gpt3dist.ops.plan import pages_for
from gpt3dist.ops.reference import TorchBackend, fused
from gpt3dist.parallel.cross_entropy import IGNORED, vocab_parallel_cross_entropy
from gpt3dist.parallel.layers import embed
from gpt3dist.parallel.mappings import gather_from_ranks, tie_copied_heads
from gpt3dist.parallel.partition import Partition
from gpt3dist.training.batch import DenseBatch, dense_batch, kept_labels
from gpt3dist.training.dropout import shared_seed
from gpt3dist.training.gathering import gradient_norm
from gpt3dist.training.inference_params import InferenceParams
from gpt3dist.training.operators import DifferentiableOps, TrainingOptions


class GPT3Output(NamedTuple):
    logits: Tensor  # [batch, length, vocabulary] fp32
    loss: Tensor | None
    hidden_states: tuple[Tensor, ...] | None  # each layer's input, then the final norm's output


class GPT3Module(nn.Module):
    """Its submodules only hold parameters. `forward` runs generation's `Transformer` on them.

    Every rank of the group makes the same calls with the same arguments.
    """

    sequence_parallel = False  # split the rows of the residual stream over the ranks
    activation_checkpointing = False  # keep each layer's input only, and recompute the rest
    jit_fusion = True  # compile the element-wise fusions when training

    def __init__(
        self,
        shard: Shard,
        tensors: Mapping[str, StoredTensor],
        group: Group,
        dtype: torch.dtype | str = "float32",
        device: torch.device | str = "cpu",
    ) -> None:
        """Copies this shard's slices of the canonical `tensors` into parameters."""
        super().__init__()
        if shard.config.experts:
            raise ValueError(
                "a mixture of experts cannot be opened as a torch module or trained: use Generator"
            )
        loaded = Transformer.load(shard, tensors, TorchBackend(dtype, device=device), group)
        self.config, self.shard, self.group = shard.config, shard, group
        self.rope_tables, weights = loaded.rope_tables, dict(loaded.weights)
        self.embedding = nn.Module()
        words = _WordEmbeddings(weights.pop(spec.WORD_EMBEDDINGS), shard.vocabulary, group)
        positions = weights.pop(spec.POSITION_EMBEDDINGS, None)
        self.embedding.word_embeddings = words
        self.embedding.register_parameter(
            "position_embeddings", nn.Parameter(positions.weight) if positions else None
        )
        self.layers = nn.ModuleList()
        # A saved optimizer state lists parameters by position, and has the QK norms after `dense`.
        for path in sorted(weights, key=lambda path: path.endswith(("query_norm", "key_norm"))):
            _attach(self, path, _ParameterHolder(weights[path]))
        if self.config.tied_head:
            self.output_layer = words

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
        `labels[i, j]` is the token after `input_ids[i, j]`, or -100; see `kept_labels`.
        With `inference_params` the tokens follow those that it holds and are added to them,
        without gradients or dropout.
        With `parallel_output` the logits are those of this rank's part of the vocabulary.
        """
        device = self._any_matrix().device
        batch = dense_batch(
            self.config,
            device,
            input_ids,
            inputs_embeds,
            attention_mask,
            position_ids,
            inference_params,
        )
        labels = kept_labels(batch, labels, prompts_len, inputs_len)
        batch = self._with_rope(batch)
        with torch.set_grad_enabled(torch.is_grad_enabled() and inference_params is None):
            logits, states = self._run(batch, output_hidden_states)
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
        ops = TorchBackend(self._any_matrix().dtype, device=self._any_matrix().device)
        return InferenceParams(self.shard, ops, pages, max_batch_size)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the norm of the whole model's gradient, and return that norm.

        torch's own function would see one shard, and let the ranks' shared weights drift apart.
        """
        norm = gradient_norm(self, self.shard, self.group)
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return norm

    def _with_rope(self, batch: DenseBatch) -> DenseBatch:
        """As in transformers, a call's last position chooses the frequencies of all its rows."""
        rope, length = self.config.rope, int(batch.positions.max()) + 1
        if rope is None:
            return batch
        if length <= (rope.switch_length or length):
            for table in self.rope_tables.values():
                table.extend(length)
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

    def _run(self, batch: DenseBatch, keep_states: bool) -> tuple[Tensor, tuple[Tensor, ...]]:
        """This rank's logits, and the hidden states if they are wanted."""
        shape = batch.size, batch.length
        split = self.sequence_parallel and self.group.size > 1
        rows = Partition(len(batch.positions), self.group.size).sizes if split else None
        options = self._options() if self.training and batch.cache is None else TrainingOptions()
        make_ops = partial(DifferentiableOps, self.group, self._any_matrix(), rows, options)
        forward = _ForwardPass(self, make_ops, keep_states)
        logits = torch.as_tensor(forward.step(batch)).unflatten(0, shape)
        return logits, tuple(forward.ops.gather_rows(x).unflatten(0, shape) for x in forward.states)

    def _options(self) -> TrainingOptions:
        config = self.config
        for name in ("hidden_dropout", "attention_dropout"):
            if not 0 <= getattr(config, name) < 1:
                raise ValueError(f"{name} must be in [0, 1), not {getattr(config, name)}")
        random = config.hidden_dropout or config.attention_dropout
        return TrainingOptions(
            hidden_dropout=config.hidden_dropout,
            attention_dropout=config.attention_dropout,
            seed=shared_seed(self.group, self._any_matrix().device) if random else 0,
            heads=self.shard.heads,
            fp32_scores=False,
            query_key_layer_scaling=config.query_key_layer_scaling,
            fp32_residual=config.fp32_residual,
            jit=self.jit_fusion and torch.is_grad_enabled(),
        )

    def _any_matrix(self) -> Tensor:
        """A weight that shows the model's present type and device."""
        return self.output_layer.weight


class _ForwardPass(Transformer):
    """One call of `forward`, on the module's present parameters.

    The stream is summed between layers, where hidden states are taken and checkpoints are kept.
    `make_ops(block)` gives operators with that block's dropout masks: 0 is the embedding.
    """

    ops: DifferentiableOps

    def __init__(
        self, module: GPT3Module, make_ops: Callable[[int], DifferentiableOps], keep_states: bool
    ) -> None:
        ops = make_ops(0)
        weights = {path: _parameters(module, path, ops) for path in module.shard.modules}
        super().__init__(module.shard, weights, ops, module.group, module.rope_tables)
        self._recompute = module.activation_checkpointing and torch.is_grad_enabled()
        self._make_ops, self._keep_states = make_ops, keep_states
        self.states: list[Tensor] = []

    def embed(self, batch: DenseBatch) -> Stream:
        words, _, positions, scale = self.embedding_terms(batch)
        total = fused.bias_dropout_add(words, None, positions, scale=scale)
        if norm := self.norm(spec.EMBEDDING_NORM):
            total = self.ops.normalize(total, None, norm)
        return Stream(self.ops.embedding_dropout(total))

    def embed_words(self, batch: DenseBatch) -> Tensor:
        if batch.embeddings is None:
            return super().embed_words(batch)
        return self.ops.scatter_rows(batch.embeddings)

    def run_layer(
        self, layer: TransformerLayer, stream: Stream, batch: DenseBatch, outputs_only: bool
    ) -> Stream:
        make_ops = self._make_ops  # a checkpoint that held `self` would keep the states alive

        def run(x: Tensor) -> Tensor:
            ops = make_ops(layer.index + 1)
            return layer(Stream(x), batch, ops, outputs_only=False).total(ops)

        x = self._kept(stream.update)
        if self._recompute:
            return Stream(checkpoint(run, x, use_reentrant=False, preserve_rng_state=False))
        return Stream(run(x))

    def logits(self, x: Tensor) -> Tensor:
        return super().logits(self._kept(x))

    def _kept(self, state: Tensor) -> Tensor:
        if self._keep_states:
            self.states.append(state)
        return state


class _ParameterHolder(nn.Module):
    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        self.weight = nn.Parameter(parameters.weight)
        self.bias = None if parameters.bias is None else nn.Parameter(parameters.bias)


class _WordEmbeddings(_ParameterHolder):
    def __init__(self, parameters: Parameters, vocabulary: Partition, group: Group) -> None:
        super().__init__(parameters)
        self.vocabulary, self.group = vocabulary, group

    def forward(self, ids: Tensor) -> Tensor:
        return embed(ids, self.weight, self.vocabulary, self.group)


def _attach(root: nn.Module, path: str, module: nn.Module) -> None:
    """Add `module` at a dotted path, with empty modules for its missing parents."""
    name, _, rest = path.partition(".")
    if not hasattr(root, name):
        root.add_module(name, nn.Module() if rest else module)
    if rest:
        _attach(root.get_submodule(name), rest, module)


def _parameters(model: GPT3Module, path: str, ops: DifferentiableOps) -> Parameters:
    held = attrgetter(path)(model)
    if isinstance(held, Tensor):
        return Parameters(held, None)
    shard, weight, bias = model.shard, held.weight, held.bias
    if shard.modules[path].kind == "replicated":
        return Parameters(ops.replicated(weight), ops.replicated(bias))
    kv_parts = sum(axes[0] == "kv_heads" for axes in shard.modules[path].parts.values())
    if kv_parts and shard.copies_kv_heads:
        total = shard.config.num_kv_heads * shard.config.head_size
        rows = shard.span("kv_heads"), total, kv_parts
        weight = tie_copied_heads(weight, model.group, *rows)
        bias = None if bias is None else tie_copied_heads(bias, model.group, *rows)
    return Parameters(weight, bias)
