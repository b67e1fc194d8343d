"""A padded batch, as `forward` takes it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpt3dist.ops.interface import Attention
from gpt3dist.ops.plan import PAGE_TOKENS, pages_for
from gpt3dist.ops.reference.attention import split_heads


@dataclass(frozen=True)
class DenseBatch:
    """`size` sequences of `length` new tokens, as rows in that order, after `past` cached ones."""

    size: int
    length: int
    past: int
    tokens: Tensor | None  # [rows]; None when embeddings are given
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
