"""The padded batch of `forward`. Its arguments are checked before any rank waits for another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpt3dist.model.config import GPT3Config
from gpt3dist.ops.interface import Alibi, Attention
from gpt3dist.ops.plan import PAGE_TOKENS, pages_for
from gpt3dist.ops.reference.attention import causal_mask, split_heads
from gpt3dist.ops.reference.fused import alibi_bias
from gpt3dist.parallel.cross_entropy import IGNORED
from gpt3dist.parallel.layers import check_ids
from gpt3dist.training.inference_params import InferenceParams


@dataclass(frozen=True)
class DenseBatch:
    """`size` sequences of `length` new tokens, as rows in that order, after `past` cached ones."""

    size: int
    length: int
    past: int
    tokens: Tensor | None  # [rows]; None when embeddings are given
    embeddings: Tensor | None  # [rows, hidden]
    positions: Tensor  # [rows]
    mask: Tensor  # [size or 1, 1, length, past + length]; True hides the key
    cache: Tensor | None  # [layers, size, pages, 2, heads, page tokens, head size]
    rope_entries: Tensor | None = None  # [rows, 2, pairs], used in place of the RoPE table's

    def heads(self, qkv: Tensor, spec: Attention) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as [size, query heads, tokens, head size]."""
        positions = self.positions
        if spec.rotation:  # the table is no buffer, so it stays behind when the model is moved
            table, entries = spec.rotation.table, self.rope_entries
            table = table[positions.to(table.device)] if entries is None else entries
            table = table.to(qkv.device)
            spec = replace(spec, rotation=spec.rotation._replace(table=table))
            positions = torch.arange(len(table), device=qkv.device)
        q, k, v = (
            x.unflatten(0, (self.size, self.length)).transpose(1, 2)
            for x in split_heads(qkv, positions, spec)
        )
        if self.cache is not None:
            k, v = self._extend(self.cache[spec.layer], k, v)
        owners = list(spec.kv_of_head)
        return (q, k, v) if len(owners) == spec.kv_heads else (q, k[:, owners], v[:, owners])

    def alibi_bias(self, alibi: Alibi | None) -> Tensor | None:
        """Distances count the batch's columns, whatever `positions` say."""
        if alibi is None:
            return None
        keys = torch.arange(self.past + self.length, device=self.mask.device)
        return alibi_bias(alibi, keys[self.past :, None], keys)

    def hidden(self, window: int) -> Tensor:
        if not window:
            return self.mask
        return self.mask | torch.ones_like(self.mask[0, 0]).tril(self.past - window)

    def _extend(self, memory: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        end = self.past + self.length
        slots = torch.arange(self.past, end, device=k.device)
        written = torch.stack([k.to(memory.dtype), v.to(memory.dtype)], 1).movedim(3, 0)
        memory[:, slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = written
        used = memory[:, : pages_for(end)].movedim(1, 3).flatten(3, 4)
        return used[:, :, :, :end].unbind(1)


def dense_batch(
    config: GPT3Config,
    device: torch.device,
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    inference_params: InferenceParams | None,
) -> DenseBatch:
    tokens = embeddings = None
    if input_ids is not None and inputs_embeds is None:
        size, length = _shape("input_ids", input_ids, ("batch", "length"))
        check_ids("input_ids", input_ids, config.vocab_size)
        tokens = input_ids.to(device).flatten()
    elif inputs_embeds is not None and input_ids is None:
        size, length, _ = _shape(
            "inputs_embeds",
            inputs_embeds,
            ("batch", "length", config.embedding_size or config.hidden_size),
        )
        embeddings = inputs_embeds.to(device).flatten(0, 1)
    else:
        raise ValueError("pass either input_ids or inputs_embeds")
    past, cache = 0, None
    if inference_params is not None:
        past, cache = inference_params.sequence_len_offset, inference_params.room(size, length)
    keys = torch.arange(past + length, device=device)
    if position_ids is None:
        if len(keys) > config.max_positions:
            raise ValueError(
                f"{len(keys)} tokens do not fit the model's {config.max_positions} positions"
            )
        position_ids = keys[None, past:]
    _shape("position_ids", position_ids, (size, length), (1, length), (length,))
    check_ids("position_ids", position_ids, config.max_positions)
    positions = position_ids.to(device).expand(size, length).flatten()
    mask = _mask(attention_mask, size, causal_mask(keys[past:], keys, 0)[None, None])
    return DenseBatch(size, length, past, tokens, embeddings, positions, mask, cache)


def kept_labels(
    batch: DenseBatch,
    labels: Tensor | None,
    prompts_len: Tensor | Sequence[int] | None,
    inputs_len: Tensor | Sequence[int] | None,
) -> Tensor | None:
    """`labels` with -100 at every position j that has no loss.

    `prompts_len` alone keeps j < prompts_len: the rows are padded text. With `inputs_len` the rows
    are a prompt and its answer, and prompts_len - 1 <= j < inputs_len - 1 predict the answer.
    """
    if labels is None:
        if prompts_len is not None or inputs_len is not None:
            raise ValueError("prompts_len and inputs_len mask the loss, so they need labels")
        return None
    device = batch.positions.device

    def column(name: str, lengths: Tensor | Sequence[int]) -> Tensor:
        values = torch.as_tensor(lengths, device=device)
        _shape(name, values, (batch.size,), (batch.size, 1))
        check_ids(name, values, torch.iinfo(torch.int32).max)
        return values.reshape(-1, 1)

    _shape("labels", labels, (batch.size, batch.length))
    if labels.is_floating_point():
        raise TypeError(f"labels must be token ids, not {labels.dtype}")
    labels, j = labels.to(device, torch.long), torch.arange(batch.length, device=device)
    if inputs_len is not None:
        labels = labels.where(j < column("inputs_len", inputs_len) - 1, IGNORED)
    if prompts_len is not None:
        prompts = column("prompts_len", prompts_len)
        labels = labels.where(j < prompts if inputs_len is None else j >= prompts - 1, IGNORED)
    return labels


def _mask(given: Tensor | None, size: int, causal: Tensor) -> Tensor:
    if given is None:
        return causal
    rest = causal.shape[1:]  # [1, length, keys]
    _shape("attention_mask", given, (size, rest[-1]), (size, *rest), (1, *rest))
    given = given.to(causal.device)
    if given.ndim == 4:
        if given.dtype != torch.bool:
            raise TypeError("an attention_mask of four dimensions must be boolean: True hides")
        return given
    if ((given != 0) & (given != 1)).any():
        raise ValueError("an attention_mask of two dimensions holds 1 for tokens and 0 for padding")
    return causal | (given == 0)[:, None, None]


def _shape(name: str, tensor: Tensor, *allowed: tuple[int | str, ...]) -> torch.Size:
    """A word in an allowed shape stands for any positive size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    for shape in allowed:
        if len(shape) == tensor.ndim and all(
            size > 0 if isinstance(wanted, str) else size == wanted
            for size, wanted in zip(tensor.shape, shape, strict=True)
        ):
            return tensor.shape
    shapes = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in dict.fromkeys(allowed))
    raise ValueError(f"{name} must have the shape {shapes}, not {list(tensor.shape)}")
