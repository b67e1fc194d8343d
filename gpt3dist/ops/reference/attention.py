"""RoPE and attention over paged KV memory, one sequence at a time."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from gpt3dist.ops.interface import Attention, Rotation
from gpt3dist.ops.plan import PAGE_TOKENS, Plan
from gpt3dist.ops.reference.fused import normalize, scale_mask_softmax


def rotate(x: Tensor, positions: Tensor, rotation: Rotation | None) -> Tensor:
    """x is [rows, heads, head size]."""
    if rotation is None:
        return x
    cos, sin = rotation.table[positions, :, None].unbind(1)  # [rows, 1, pairs]
    pairs = cos.shape[-1]
    turned, rest = x[..., : 2 * pairs], x[..., 2 * pairs :]
    axis, shape = (-1, (pairs, 2)) if rotation.interleaved else (-2, (2, pairs))
    a, b = turned.unflatten(-1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([turned, rest], -1)


def split_heads(qkv: Tensor, positions: Tensor, spec: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values as [rows, heads, head size], normed and rotated."""
    counts = [len(spec.kv_of_head), spec.kv_heads, spec.kv_heads]
    q, k, v = qkv.unflatten(1, (sum(counts), spec.head_size)).split(counts, dim=1)
    q = rotate(normalize(q, spec.query_norm), positions, spec.rotation)
    k = rotate(normalize(k, spec.key_norm), positions, spec.rotation)
    return q, k, v


def causal_mask(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    """[queries, keys] from their positions; True hides the key."""
    distance = queries[:, None] - keys
    return (distance < 0) | (distance >= window) if window else distance < 0


class PagedBatch:
    """A plan as tensors, with KV memory of [layers, pages, 2, heads, page tokens, head size]."""

    def __init__(self, plan: Plan, kv_memory: Tensor) -> None:
        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=kv_memory.device)

        self.kv_memory = kv_memory
        self.tokens, self.positions = tensor(plan.tokens), tensor(plan.positions)
        self.outputs, self.copies = tensor(plan.outputs), tensor(plan.copies)
        tables, positions, pages = plan.tables, plan.positions, plan.pages
        self.row_pages = tensor(pages[tables + positions // PAGE_TOKENS])
        self.sequences = []  # rows, length and page table
        for start, end in pairwise([0, *np.flatnonzero(np.diff(tables)) + 1, plan.rows]):
            last = int(positions[end - 1])
            table = pages[tables[start] :][: last // PAGE_TOKENS + 1]
            self.sequences.append((slice(start, end), last + 1, tensor(table)))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, spec: Attention) -> Tensor:
        memory = self.kv_memory[spec.layer]
        memory[self.copies[:, 1]] = memory[self.copies[:, 0]]
        written = torch.stack([k.to(memory.dtype), v.to(memory.dtype)], 1)
        memory[self.row_pages, :, :, self.positions % PAGE_TOKENS] = written
        contexts = []
        for rows, length, table in self.sequences:
            stored = memory[table].permute(1, 2, 0, 3, 4).flatten(2, 3)  # [2, heads, tokens, size]
            keys, values = stored[:, list(spec.kv_of_head), :length].float()
            hidden = causal_mask(
                self.positions[rows], torch.arange(length, device=q.device), spec.window
            )
            scores = q[rows].transpose(0, 1).float() @ keys.mT
            contexts.append(
                (scale_mask_softmax(scores, hidden, spec.scale) @ values).transpose(0, 1)
            )
        return torch.cat(contexts)
