"""An opened checkpoint."""

import functools
import hashlib
import json
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from gpt3dist.checkpoint.lazy import Stored, bits, row_blocks
from gpt3dist.model.config import GPT3Config
from gpt3dist.text import Tokenizer

_BLOCK_VALUES = 1 << 23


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
    adapted: bool = False  # an adapter is merged into the tensors

    def load_tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    def ends_and_begin(self) -> tuple[tuple[int, ...], int | None]:
        """`eos_ids` and `bos_id`, or the tokenizer's where the settings give none."""
        tokenizer, ends, begin = self.load_tokenizer(), self.eos_ids, self.bos_id
        if tokenizer and not ends and tokenizer.eos_id is not None:
            ends = (tokenizer.eos_id,)
        return ends, tokenizer.bos_id if tokenizer and begin is None else begin

    def fingerprint(self, abandoned: threading.Event | None = None) -> str:
        """A hash of the settings, the tokenizer and every weight, but of no path.

        It reads the whole model, unless `abandoned` is set meanwhile, which raises CancelledError.
        """
        config = {
            setting.name: repr(value)
            for setting in fields(self.config)
            if (value := getattr(self.config, setting.name)) != setting.default
        }
        settings = [config, self.eos_ids, self.bos_id, self.generation]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        preset = self.format == "random" and not self.adapted  # its settings fix its weights
        for name in sorted(() if preset else self.tensors):
            for block in _blocks(self.tensors[name]):
                if abandoned and abandoned.is_set():
                    raise CancelledError
                digest.update(zlib.crc32(block.data).to_bytes(4))
        if tokenizer := self.load_tokenizer():
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save(Path(folder))
                for file in sorted(Path(folder).iterdir()):
                    digest.update(file.read_bytes())
        return digest.hexdigest()

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return self.tokenizer() if callable(self.tokenizer) else self.tokenizer


def _blocks(tensor: Stored) -> Iterator[np.ndarray]:
    """Its bytes in the order that they are stored, which saves transposing them."""
    for index in row_blocks(tensor, _BLOCK_VALUES):
        block = bits(tensor[index])
        # numpy copies on this thread alone, where torch would take cores from the engine.
        yield np.ascontiguousarray(block.T if block.strides[0] == block.itemsize else block)
