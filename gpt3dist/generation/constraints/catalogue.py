"""The entries of `choices`, checked and packed into flat arrays."""

import hashlib
import json
from array import array
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain, compress
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gpt3dist.arguments import StrPath
from gpt3dist.errors import Argument, ArgumentError, ArgumentTypeError, add_context
from gpt3dist.generation.constraints.state import Constraint
from gpt3dist.text.tokenizer import utf8

MAX_CHOICES = 10_000_000
MAX_CHOICE_LENGTH = 16_384  # characters or tokens
MAX_TOTAL_CHARACTERS, MAX_TOTAL_TOKENS = 256 * 2**20, 64 * 2**20
CHOICES = Argument("choices")


class Catalogue:
    """A value for `choices` that is checked and compiled once, however often it is passed.

    `entries` are strings and lists of token ids, or an integer array [entries, tokens]. They are
    copied, so changing them afterwards changes nothing.
    """

    def __init__(self, entries: Iterable[Any]) -> None:
        self.texts: tuple[str, ...] = ()
        # The first trie that was compiled from it, and for which model: no cache can evict this.
        self.compiled: tuple[Hashable, Constraint] | None = None
        if getattr(entries, "ndim", 1) == 2:
            self._pack_matrix(np.asarray(getattr(entries, "cpu", lambda: entries)()))
        elif isinstance(entries, Iterable) and not isinstance(entries, str | bytes):
            self._pack(tuple(entries))
        else:
            kind = type(entries).__name__
            raise ArgumentTypeError(CHOICES, f" must be a list of strings or id lists, not {kind}")

    @classmethod
    def read(cls, path: StrPath) -> Self:
        """From a .npy array of ids, a .json list, .jsonl, or text with one entry a line."""
        file, suffix = Path(path), Path(path).suffix.lower()
        try:
            if suffix == ".npy":
                return cls(np.load(file, allow_pickle=False))
            text = file.read_text(encoding="utf-8-sig")
            if suffix == ".json":
                if not isinstance(entries := json.loads(text), list):
                    raise ValueError("it must hold a JSON list")
                return cls(entries)
            lines = filter(str.strip, text.split("\n"))
            return cls(map(json.loads, lines) if suffix == ".jsonl" else lines)
        except (ArgumentError, ArgumentTypeError) as error:
            add_context(error, f"{file}: ")
            raise
        except (ValueError, EOFError, RecursionError) as error:
            raise ValueError(f"{file} cannot be read as a catalogue: {error}") from None

    def __len__(self) -> int:
        return len(self.is_text)

    def __iter__(self) -> Iterator[str | list[int]]:
        texts, lengths, start = iter(self.texts), iter(self.lengths.tolist()), 0
        for is_text in self.is_text.tolist():
            if is_text:
                yield next(texts)
            else:
                yield self.tokens[start : (start := start + next(lengths))].tolist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Catalogue) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<Catalogue of {len(self):,} entries>"

    @cached_property
    def _key(self) -> tuple[bytes, tuple[str, ...]]:
        digest = hashlib.sha256(b"%d %d " % (len(self), len(self.lengths)))
        for part in (self.is_text, self.lengths, self.tokens):
            digest.update(part.data)
        return digest.digest(), self.texts

    def _pack_matrix(self, matrix: NDArray[Any]) -> None:
        _check_count(len(matrix))
        if matrix.dtype.kind not in "iu":
            raise ArgumentTypeError(CHOICES, f" must hold integer ids, not {matrix.dtype}")
        self.is_text = np.zeros(len(matrix), bool)  # [entries]
        self.lengths = np.full(len(matrix), matrix.shape[1], np.int32)  # [entries that are ids]
        _check_lengths(self.lengths, MAX_TOTAL_TOKENS, "tokens")
        if matrix.size and not 0 <= matrix.min() <= matrix.max() < 2**31:
            raise _bad_id()
        self.tokens = matrix.astype(np.int32, order="C").ravel()  # of those entries, end to end

    def _pack(self, entries: tuple[Any, ...]) -> None:
        _check_count(len(entries))
        kinds = set(map(type, entries))
        if any(hasattr(kind, "tolist") for kind in kinds):  # rows of an array or tensor
            entries = tuple(x.tolist() if hasattr(x, "tolist") else x for x in entries)
            kinds = set(map(type, entries))
        for kind in kinds:
            if not issubclass(kind, str | list | tuple):
                problem = f" must hold strings or lists of token ids, not {kind.__name__}"
                raise ArgumentTypeError(CHOICES, problem)
        is_text = {kind: issubclass(kind, str) for kind in kinds}
        self.is_text = np.fromiter(map(is_text.get, map(type, entries)), bool, len(entries))
        self.texts = _those(entries, self.is_text)
        lengths = np.fromiter(map(len, self.texts), np.int64, len(self.texts))
        _check_lengths(lengths, MAX_TOTAL_CHARACTERS, "characters")
        for index, text in enumerate(entries if self.texts else ()):
            if isinstance(text, str) and not text.isascii():
                utf8(text, f"choices[{index}]")

        rows = _those(entries, ~self.is_text)
        self.lengths = np.fromiter(map(len, rows), np.int32, len(rows))
        _check_lengths(self.lengths, MAX_TOTAL_TOKENS, "tokens")
        try:  # unlike NumPy, `array` converts no float or string
            self.tokens = np.frombuffer(array("i", chain.from_iterable(rows)), np.int32)
        except (TypeError, OverflowError):
            raise _bad_id() from None
        if self.tokens.min(initial=0) < 0:
            raise _bad_id()


def freeze_choices(choices: Any) -> Catalogue | tuple[Any, ...]:
    """A tuple of strings stays the same object, by which the cache finds it without a pass over it.

    Its entries are checked when it is compiled.
    """
    if isinstance(choices, Catalogue):
        return choices
    is_matrix = getattr(choices, "ndim", 1) == 2
    if isinstance(choices, Iterable) and not (is_matrix or isinstance(choices, str | bytes)):
        choices = tuple(choices)
        if not choices or isinstance(choices[0], str):
            return choices
    return Catalogue(choices)


def _those(entries: tuple[Any, ...], wanted: NDArray[np.bool_]) -> tuple[Any, ...]:
    return entries if wanted.all() else tuple(compress(entries, wanted.tobytes()))


def _bad_id() -> ArgumentError:
    return ArgumentError(CHOICES, " must hold token ids that are integers from 0, with no padding")


def _check_count(count: int) -> None:
    if not 0 < count <= MAX_CHOICES:
        raise ArgumentError(CHOICES, f" must hold 1 to {MAX_CHOICES:,} entries, not {count:,}")


def _check_lengths(lengths: NDArray[Any], most: int, unit: str) -> None:
    if lengths.max(initial=0) > MAX_CHOICE_LENGTH or lengths.sum() > most:
        raise ArgumentError(
            CHOICES,
            f" may have {MAX_CHOICE_LENGTH:,} {unit} each and {most:,} in all; these have up to "
            f"{lengths.max():,} and {lengths.sum():,}",
        )
