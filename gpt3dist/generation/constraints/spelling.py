"""Tokens whose bytes join to exactly a given text."""

from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from gpt3dist.text import Tokenizer


class Speller:
    """Uses the tokenizer's own split where that is exact, and else the fewest tokens."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_ids: tuple[int, ...]) -> None:
        self._tokenizer = tokenizer
        # An end token or an id that the model lacks spells nothing.
        self._pieces = [
            b"" if token >= vocab_size or token in end_ids else piece
            for token, piece in enumerate(tokenizer.pieces)
        ]

    def spell(self, texts: list[str]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The tokens of all `texts` in one run, and the number for each."""
        rows = self._tokenizer.encode_continuations(texts)
        piece = self._pieces.__getitem__
        for index, (text, row) in enumerate(zip(texts, rows, strict=True)):
            pieces = [*map(piece, row)]
            if b"".join(pieces) != text.encode() or not all(pieces):
                rows[index] = self._shortest(text)
        lengths = np.fromiter(map(len, rows), np.int32, len(rows))
        return np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths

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
