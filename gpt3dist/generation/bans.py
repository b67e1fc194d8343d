"""Tokens that a request rules out: single ids, sequences of ids, and texts."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate

from gpt3dist.text import Tokenizer


class PieceIndex:
    """Finds tokens by their bytes."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        pieces = tokenizer.pieces[:vocab_size]
        self._order = array("i", sorted(range(len(pieces)), key=pieces.__getitem__))
        self._sorted = [pieces[token] for token in self._order]
        self._joined = b"\xff".join(self._sorted)  # no UTF-8 text has this byte
        self._ends = [*accumulate(len(piece) + 1 for piece in self._sorted)]

    def starting_with(self, text: bytes) -> array:
        pieces = self._sorted
        return self._order[bisect_left(pieces, text) : bisect_left(pieces, text + b"\xff\xff")]

    def holding(self, text: bytes) -> Iterable[int]:
        start = 0
        while (start := self._joined.find(text, start)) >= 0:
            place = bisect_right(self._ends, start)
            yield self._order[place]
            start = self._ends[place]


class BadWords:
    """Bans the token that would complete a bad word.

    A list of ids may begin in the prompt, as in transformers. A text is looked for in the
    generated text only, like a stop string, however it is tokenized.
    """

    def __init__(
        self,
        sequences: Iterable[Sequence[int]],
        texts: Iterable[str] = (),
        tokenizer: Tokenizer | None = None,
        index: PieceIndex | None = None,
    ) -> None:
        self._after_ids: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for ids in sequences:
            self._after_ids[tuple(ids[:-1])].append(ids[-1])
        always = set(self._after_ids.pop((), ()))
        self._lengths = sorted({*map(len, self._after_ids)})

        self._tokenizer, self._index = tokenizer, index
        self._rests: dict[bytes, list[bytes]] = defaultdict(list)  # of a text, by its beginning
        for data in map(str.encode, texts):
            assert index
            always.update(index.holding(data))
            for cut in range(1, len(data)):
                self._rests[data[:cut]].append(data[cut:])
        self._reach = max(map(len, self._rests), default=0)
        self._after_text = lru_cache(maxsize=1024)(self._completing)
        self.always = array("i", sorted(always))
        self.depends_on_history = bool(self._after_ids or self._rests)

    def after(self, history: array, generated: array) -> array:
        """Those banned at this point, beside `always`. `history` is the prompt and `generated`."""
        banned = array("i")
        for length in self._lengths:
            if length <= len(history):
                banned.extend(self._after_ids.get(tuple(history[-length:]), ()))
        if self._rests and self._tokenizer:
            tail = b""
            for token in reversed(generated):
                tail = self._tokenizer.piece(token) + tail
                if len(tail) >= self._reach:
                    break
            for start in range(max(0, len(tail) - self._reach), len(tail)):
                if tail[start:] in self._rests:
                    banned += self._after_text(tail[start:])
        return banned

    def _completing(self, beginning: bytes) -> array:
        assert self._index
        starting_with = self._index.starting_with
        return array("i", {t for rest in self._rests[beginning] for t in starting_with(rest)})
