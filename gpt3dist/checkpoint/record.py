"""An opened checkpoint."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpt3dist.checkpoint.fingerprint import fingerprint, further_settings
from gpt3dist.checkpoint.lazy import Stored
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
    bos_id: int | None = None
    generation: dict[str, Any] = field(default_factory=dict)
    tokenizer: Tokenizer | Callable[[], Tokenizer] | None = None  # or what loads it
    tokenizer_kind: str | None = None  # how to read a tokenizer that the user supplies
    tokenizer_options: Mapping[str, Any] = field(default_factory=dict)  # for `load_tokenizer`
    padded_from: int | None = None  # a reader's note that later rows are padding unless tokenized
    family: str | None = None  # the Hugging Face model_type, if it came with one
    adapted: bool = False  # an adapter is merged into the tensors
    # What stored jobs hashed for a config field, `eos_ids`, `bos_id` or `generation`, where the
    # reader gives the same files another value.
    fingerprinted: Mapping[str, Any] = field(default_factory=dict)
    files: Files = field(default_factory=Files)  # the versions that were opened

    def load_tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def ends_and_begin(self) -> tuple[tuple[int, ...], int | None]:
        """The ids that end a text, by the settings or by the tokenizer, and the begin id."""
        tokenizer, ends, begin = self.load_tokenizer(), self.eos_ids, self.bos_id
        if tokenizer and tokenizer.eos_id is not None and tokenizer.eos_id not in ends:
            ends = (*ends, tokenizer.eos_id)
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
