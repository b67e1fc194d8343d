"""An opened checkpoint."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gpt3dist.checkpoint.fingerprint import fingerprint, further_settings
from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.rounding import rounded
from gpt3dist.checkpoint.versions import Files
from gpt3dist.model.config import GPT3Config
from gpt3dist.text import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model in the canonical naming. One in memory needs only `config` and `tensors`."""

    config: GPT3Config
    tensors: Mapping[str, Stored]
    format: str = "memory"
    saved_layout: str = "in memory"
    eos_ids: tuple[int, ...] = ()
    other_eos_ids: tuple[int, ...] = ()  # from overridden settings; only special tokens count
    bos_id: int | None = None
    generation: dict[str, Any] = field(default_factory=dict)
    tokenizer: Tokenizer | Callable[[], Tokenizer] | None = None  # or what loads it
    tokenizer_kind: str | None = None  # how to read a tokenizer that the user supplies
    tokenizer_options: Mapping[str, Any] = field(default_factory=dict)  # for `load_tokenizer`
    padded_from: int | None = None  # a reader's note that later rows are padding unless tokenized
    family: str | None = None  # the Hugging Face model_type, if it came with one
    adapted: bool = False  # an adapter is merged into the tensors
    # Tensors that are computed while loading and not rounded yet, and their stored types.
    computed: Mapping[str, torch.dtype] = field(default_factory=dict)
    # What stored jobs hashed for a config field, `eos_ids`, `bos_id`, `generation` or `tensors`,
    # where the same files now give another value.
    fingerprinted: Mapping[str, Any] = field(default_factory=dict)
    files: Files = field(default_factory=Files)  # the versions that were opened

    def tensors_for(self, dtype: str, quantize: str | None = None) -> Mapping[str, Stored]:
        """`tensors`, for a back end that keeps its matrices in `dtype` and its vectors in fp32."""
        if quantize:  # int8 levels are unrelated to the stored values, and favour none of them
            return self.tensors
        return dict(self.tensors) | {
            name: rounded(name, self.tensors[name], getattr(torch, dtype))
            for name, stored in self.computed.items()
            if stored != torch.float32 and len(self.tensors[name].shape) == 2
        }

    def load_tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def ends_and_begin(self) -> tuple[tuple[int, ...], int | None]:
        """The ids that end a text, by the settings or by the tokenizer, and the begin id."""
        tokenizer, ends, begin = self.load_tokenizer(), self.eos_ids, self.bos_id
        if tokenizer and tokenizer.eos_id is not None and tokenizer.eos_id not in ends:
            ends = (*ends, tokenizer.eos_id)
        if tokenizer and (others := [token for token in self.other_eos_ids if token not in ends]):
            ends = (*ends, *(token for token in others if not tokenizer.piece(token)))
        return ends, tokenizer.bos_id if tokenizer and begin is None else begin

    def fingerprint(self, abandoned: threading.Event | None = None) -> str:
        """A hash of the settings, the tokenizer and every weight, but of no path.

        It reads the whole model, unless `abandoned` is set meanwhile, which raises CancelledError.
        """
        return fingerprint(self, abandoned)

    def further_settings(self) -> dict[str, Any]:
        """As JSON, the settings that decide a result and that `fingerprint` may not cover."""
        return further_settings(self)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return self.tokenizer() if callable(self.tokenizer) else self.tokenizer
