"""Recognising a checkpoint's format and opening it."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import torch

from gpt3dist.checkpoint.hf import read_hf
from gpt3dist.checkpoint.locate import resolve, resolve_tokenizer
from gpt3dist.checkpoint.presets import read_preset
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.shapes import PRESET_PREFIX
from gpt3dist.checkpoint.vocabulary import grown, ids_with_added_tokens, resized
from gpt3dist.errors import CheckpointError
from gpt3dist.text import Tokenizer, has_tokenizer, load_tokenizer

StrPath = str | os.PathLike[str]


def open_checkpoint(
    model: StrPath, *, tokenizer: StrPath | Tokenizer | None = None, lora: StrPath | None = None
) -> Checkpoint:
    """Checks a model's names, shapes and file lengths. Weights are read only when indexed."""
    location = resolve(model)
    try:
        checkpoint = _read(location)
    except CheckpointError:
        raise
    except KeyError as error:
        raise CheckpointError(f"{location} lacks the setting {error}") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError, OSError) as error:
        raise CheckpointError(f"cannot open {location}: {error}") from error
    if tokenizer is not None:
        checkpoint = _with_tokenizer(checkpoint, tokenizer)
    return _with_stored_types(checkpoint)


def _read(location: str) -> Checkpoint:
    if location.startswith(PRESET_PREFIX):
        return read_preset(location.removeprefix(PRESET_PREFIX))
    folder = Path(location)
    checkpoint = read_hf(folder)
    if checkpoint.tokenizer is None and has_tokenizer(folder):
        loader = functools.partial(load_tokenizer, folder, checkpoint.tokenizer_kind)
        checkpoint = dataclasses.replace(checkpoint, tokenizer=loader)
        return grown(checkpoint, ids_with_added_tokens(folder))
    return checkpoint


def _with_tokenizer(checkpoint: Checkpoint, tokenizer: StrPath | Tokenizer) -> Checkpoint:
    if not isinstance(tokenizer, Tokenizer):
        tokenizer = load_tokenizer(resolve_tokenizer(tokenizer), checkpoint.tokenizer_kind)
    fit = resized if checkpoint.vocabulary_padded else grown
    return dataclasses.replace(fit(checkpoint, tokenizer.vocab_size), tokenizer=tokenizer)


def _with_stored_types(checkpoint: Checkpoint) -> Checkpoint:
    tensors = checkpoint.tensors
    int8 = [name for name, tensor in tensors.items() if tensor.dtype == torch.int8]
    for name in int8:
        if f"{name}_scale" not in tensors:
            raise CheckpointError(f"{name} is int8 and has no scale")
    candidates = ("layers.0.mlp.up.weight", "word_embeddings.weight", "final_norm.weight")
    dtype = next(tensors[name].dtype for name in candidates if name not in int8)
    types: dict[str, Any] = {
        "dtype": str(dtype).removeprefix("torch."),
        "quantization": "int8" if int8 else None,
    }
    return dataclasses.replace(checkpoint, config=dataclasses.replace(checkpoint.config, **types))
