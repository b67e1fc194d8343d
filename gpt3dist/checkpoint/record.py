"""An opened checkpoint."""

import functools
import hashlib
import json
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from gpt3dist.checkpoint.lazy import Index, Stored
from gpt3dist.model.config import GPT3Config
from gpt3dist.text import Tokenizer

_HASHED_WHOLE = 1 << 16  # values; larger tensors are sampled
_PATCHES, _PATCH_SIDE = 8, 32


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model in the canonical naming. One in memory needs only `config` and `tensors`."""

    config: GPT3Config
    tensors: Mapping[str, Stored]
    format: str = "memory"
    saved_layout: str = "in memory"
    eos_ids: tuple[int, ...] = ()
    bos_id: int | None = None
    generation: dict[str, Any] = field(default_factory=dict)
    tokenizer: Tokenizer | Callable[[], Tokenizer] | None = None  # or what loads it
    tokenizer_kind: str | None = None  # how to read a tokenizer that the user supplies
    padded_from: int | None = None  # a reader's note that later rows are padding unless tokenized
    family: str | None = None  # the Hugging Face model_type, if it came with one

    def load_tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def fingerprint(self) -> str:
        """A hash of the settings, the tokenizer and a sample of every tensor, but of no path."""
        settings = [repr(self.config), self.eos_ids, self.bos_id, self.generation]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for _, tensor in sorted(self.tensors.items()):
            for index in _samples(tuple(tensor.shape)):
                digest.update(tensor[index].detach().to("cpu", torch.float32).numpy().tobytes())
        if tokenizer := self.load_tokenizer():
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save(Path(folder))
                for file in sorted(Path(folder).iterdir()):
                    digest.update(file.read_bytes())
        return digest.hexdigest()

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return self.tokenizer() if callable(self.tokenizer) else self.tokenizer


def _samples(shape: tuple[int, ...]) -> Iterator[Index]:
    if math.prod(shape) <= _HASHED_WHOLE:
        yield tuple(slice(0, size) for size in shape)
        return
    for patch in range(_PATCHES):  # along the diagonal, both corners included
        starts = (max(size - _PATCH_SIDE, 0) * patch // (_PATCHES - 1) for size in shape)
        yield tuple(slice(start, start + _PATCH_SIDE) for start in starts)
