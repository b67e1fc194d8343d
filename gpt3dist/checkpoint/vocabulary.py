"""Fitting the embedding to a vocabulary."""

import dataclasses
import functools
import json
from pathlib import Path

import numpy as np

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.files import read_json
from gpt3dist.checkpoint.lazy import FLOAT32, Stored
from gpt3dist.checkpoint.quantized import dequantized
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.errors import CheckpointError

_TABLES = ("word_embeddings.weight", "head.weight", "head.bias")
_MOST_IDS = 1 << 24  # a mistyped id would otherwise fill memory with rows


def resized(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """With `size` vocabulary rows: further ones are dropped, and new ones are the mean row."""
    tensors, computed = dict(checkpoint.tensors), dict(checkpoint.computed)
    if size != checkpoint.config.vocab_size:
        if size > _MOST_IDS:
            raise CheckpointError(f"a token id of {size - 1:,} is too large to be real")
        for name in filter(tensors.__contains__, _TABLES):
            table = dequantized(tensors[name], FLOAT32)
            tensors[name] = fitted = _with_rows(table, size)
            if fitted.dtype != table.dtype:
                computed.setdefault(name, table.dtype)
    config = dataclasses.replace(checkpoint.config, vocab_size=size)
    return dataclasses.replace(
        checkpoint, config=config, tensors=tensors, computed=computed, padded_from=None
    )


def without_zero_rows(checkpoint: Checkpoint, size: int) -> Checkpoint:
    """Drops the rows from `size` on if they are all zeros. The fingerprint still counts them."""
    if size >= checkpoint.config.vocab_size:
        return checkpoint
    tables = {name: checkpoint.tensors[name] for name in _TABLES if name in checkpoint.tensors}
    if any(dequantized(table, FLOAT32)[size:,].any() for table in tables.values()):
        return checkpoint
    padded = {"vocab_size": checkpoint.config.vocab_size, "tensors": tables}
    return dataclasses.replace(
        resized(checkpoint, size), fingerprinted={**checkpoint.fingerprinted, **padded}
    )


def grown(checkpoint: Checkpoint, size: int) -> Checkpoint:
    return resized(checkpoint, size) if size > checkpoint.config.vocab_size else checkpoint


def _with_rows(table: Stored, size: int) -> Stored:
    rows, *width = table.shape
    if size <= rows:
        return lazy.narrow(table, 0, size)

    @functools.cache
    def mean() -> np.ndarray:
        # NumPy adds in one order whatever the thread count, so every rank gets the same bits.
        floats = lazy.cast(table, FLOAT32)
        total = sum(floats[block].sum(0, dtype="float64") for block in lazy.row_blocks(floats))
        return np.asarray(total / rows, FLOAT32)

    shape = (size - rows, *width)
    added = lazy.Lazy(shape, FLOAT32, lambda at: np.broadcast_to(mean(), shape)[at].copy())
    return lazy.join([table, added])


def ids_with_added_tokens(folder: Path) -> int:
    """One more than the highest added token's id, found without loading the tokenizer."""
    ids = list(read_json(folder / "added_tokens.json", optional=True).values())
    if (file := folder / "tokenizer.json").is_file():
        with file.open(encoding="utf-8", errors="replace") as stream:
            listing = stream.read(1 << 20).partition('"added_tokens":')[2].lstrip()
        try:
            ids += [token["id"] for token in json.JSONDecoder().raw_decode(listing)[0]]
        except (ValueError, RecursionError):  # the list is not near the top, its usual place
            ids += [token["id"] for token in read_json(file).get("added_tokens", ())]
    return max(ids, default=-1) + 1
