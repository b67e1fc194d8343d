"""Tokens whose bytes join to exactly a given text."""

from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from gpt3dist.text import Tokenizer


class Speller:
    """Uses the tokenizer's own split where that is exact, and else the fewest tokens.

    A special token's name becomes that token, as in `encode`, unless it is an end token.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: tuple[int, ...]) -> None:
        self._tokenizer = tokenizer
        # An end token or an id that the model lacks spells nothing.
        self._pieces = tokenizer.pieces[:vocab_size]
        self._pieces += [b""] * (tokenizer.vocab_size - vocab_size)
        for token, name in tokenizer.special_tokens.items():
            self._pieces[token] = name.encode() if token < vocab_size else b""
        for token in end_ids:
            if token < tokenizer.vocab_size:
                self._pieces[token] = b""

    def spell(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The tokens of all `texts` in one run, and the number for each."""
        rows = self._tokenizer.encode_continuations(texts, special=True)
        for index, text in enumerate(texts):
            if not self._spells(rows[index], text):
                rows[index] = self._respelled(text, rows[index])
        lengths = np.fromiter(map(len, rows), np.int32, len(rows))
        return np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths

    def _spells(self, row: list[int], text: str) -> bool:
        pieces = [*map(self._pieces.__getitem__, row)]
        return b"".join(pieces) == text.encode() and all(pieces)

    def _respelled(self, text: str, row: list[int]) -> list[int]:
        special = self._tokenizer.special_tokens.keys() & row
        if special and not any(self._pieces[token] for token in special):  # only end tokens
            [row] = self._tokenizer.encode_continuations([text])
        return row if self._spells(row, text) else self._shortest(text)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        # Of equal pieces the highest id wins: SentencePiece lists its byte fallbacks first.
        return {piece: token for token, piece in enumerate(self._pieces)}

    def _shortest(self, text: str) -> list[int]:
        data, longest = text.encode(), self._tokenizer.max_piece_bytes
        best = {len(data): (0, 0)}  # start: (tokens that spell the rest, end of the first)
        for start in reversed(range(len(data))):
            ends = range(start + 1, min(start + longest, len(data)) + 1)
            ways = [(best[e][0] + 1, e) for e in ends if e in best and data[start:e] in self._ids]
            if ways:
                best[start] = min(ways)
        if 0 not in best:
            raise ValueError(f"{text[:80]!r} cannot be spelled without an unknown or end token")
        tokens, start = [], 0
        while start < len(data):
            end = best[start][1]
            tokens.append(self._ids[data[start:end]])
            start = end
        return tokens
