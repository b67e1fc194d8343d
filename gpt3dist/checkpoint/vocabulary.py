"""Fitting the embedding to a vocabulary."""

import dataclasses
import functools
import json
from pathlib import Path

import torch
from torch import Tensor

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.files import read_json
from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.quantized import dequantized
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.errors import CheckpointError

_TABLES = ("word_embeddings.weight", "head.weight")
_MOST_IDS = 1 << 24  # a mistyped id would otherwise fill memory with rows


def resized(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """With `size` vocabulary rows: further ones are dropped, and new ones are the mean row."""
    tensors, computed = dict(checkpoint.tensors), dict(checkpoint.computed)
    if size != checkpoint.config.vocab_size:
        if size > _MOST_IDS:
            raise CheckpointError(f"a token id of {size - 1:,} is too large to be real")
        floats = dequantized(tensors, torch.float32)
        for name in filter(tensors.__contains__, _TABLES):
            tensors.pop(f"{name}_scale", None)
            tensors[name] = _with_rows(floats[name], size)
            if tensors[name].dtype != floats[name].dtype:
                computed.setdefault(name, floats[name].dtype)
    config = dataclasses.replace(checkpoint.config, vocab_size=size)
    return dataclasses.replace(
        checkpoint, config=config, tensors=tensors, computed=computed, padded_from=None
    )


def without_zero_rows(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """Drops the rows from `size` on if they are all zeros. The fingerprint still counts them."""
    if size >= checkpoint.config.vocab_size:
        return checkpoint
    tables = {name: checkpoint.tensors[name] for name in _TABLES if name in checkpoint.tensors}
    if any(table[size:,].any() for table in tables.values()):
        return checkpoint
    padded = {"vocab_size": checkpoint.config.vocab_size, "tensors": tables}
    return dataclasses.replace(
        resized(checkpoint, size), fingerprinted={**checkpoint.fingerprinted, **padded}
    )


def grown(checkpoint: Checkpoint, size: int) -> Checkpoint:
    return resized(checkpoint, size) if size > checkpoint.config.vocab_size else checkpoint


def _with_rows(table: Stored, size: int) -> Stored:
    rows, width = table.shape
    if size <= rows:
        return lazy.narrow(table, 0, size)

    @functools.cache
    def mean() -> Tensor:
        # NumPy adds in one order whatever the thread count, so every rank gets the same bits.
        blocks = (table[block].detach().float().cpu().numpy() for block in lazy.row_blocks(table))
        total = sum(block.sum(0, dtype="float64") for block in blocks)
        return torch.tensor(total / rows).float()

    shape = (size - rows, width)
    added = lazy.Lazy(shape, torch.float32, lambda index: mean().expand(shape)[index].clone())
    return lazy.join([table, added])


def ids_with_added_tokens(folder: Path) -> int:
    """One more than the highest added token's id, found without loading the tokenizer."""
    ids = list(read_json(folder / "added_tokens.json", optional=True).values())
    if (file := folder / "tokenizer.json").is_file():
        with file.open(encoding="utf-8", errors="replace") as stream:
            listing = stream.read(1 << 20).partition('"added_tokens":')[2].lstrip()
        try:
            ids += [token["id"] for token in json.JSONDecoder().raw_decode(listing)[0]]
        except (
            ValueError,
            RecursionError,
        ):  # the list is not near the top, where the tokenizers library puts it
            ids += [token["id"] for token in read_json(file).get("added_tokens", ())]
    return max(ids, default=-1) + 1
