"""A grammar without the texts that a beam search has already found.

A grammar allows every tokenization of a text, so all the beams can end in the same few texts. The
search then runs again under this constraint, in which every path leads to a new text.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gpt3dist.generation.constraints.state import Constraint
from gpt3dist.text.tokenizer import Tokenizer

_ids_by_spelling: weakref.WeakKeyDictionary[Tokenizer, dict[bytes, list[int]]] = (
    weakref.WeakKeyDictionary()
)


@dataclass(slots=True)
class _Prefix:
    """A node in the byte trie of the found texts."""

    children: dict[int, "_Prefix"] = field(default_factory=dict)
    found: bool = False  # it is a whole one
    exhausted: bool | None = None  # all of the grammar's texts that begin so are found


@dataclass(frozen=True, eq=False)
class _Remaining(Constraint):
    """The grammar's state while the text is still a prefix of a found one."""

    grammar: Constraint
    prefix: _Prefix
    tokenizer: Tokenizer
    end_ids: Sequence[int]
    nbytes: int = 0  # it is never cached

    def advance(self, token: int) -> Constraint:
        grammar = self.grammar.advance(token)
        if token not in self._within:
            return grammar
        state = _Remaining(grammar, self._within[token], self.tokenizer, self.end_ids)
        state.mask()  # fails here, for one request, and not while a shared step is being planned
        return state

    def mask(self) -> NDArray[np.int32]:
        return self._mask

    def is_exhausted(self) -> bool:
        """Depth-first without recursion, since a grammar can dictate thousands of tokens."""
        stack = [(self, iter(self._within))]
        while stack:
            state, tokens = stack[-1]
            if state.prefix.exhausted is not None:
                stack.pop()
                if stack and not state.prefix.exhausted:
                    stack[-1][0].prefix.exhausted = False
            elif state._can_leave:
                state.prefix.exhausted = False
            elif (token := next(tokens, None)) is None:
                state.prefix.exhausted = True
            elif not state._within[token].exhausted:
                stack.append((after := state._after(token), iter(after._within)))
        return bool(self.prefix.exhausted)

    def _after(self, token: int) -> "_Remaining":
        grammar = self.grammar.advance(token)
        return _Remaining(grammar, self._within[token], self.tokenizer, self.end_ids)

    @cached_property
    def _within(self) -> dict[int, _Prefix]:
        """The allowed tokens after which the text is still a prefix of a found one."""
        mask, ids = self._grammar_mask(), _spellings(self.tokenizer)
        return {
            token: prefix
            for spelling, prefix in _below(self.prefix, self.tokenizer.max_piece_bytes)
            for token in ids.get(spelling, ())
            if token < 32 * len(mask) and mask.item(token // 32) >> token % 32 & 1
            if token not in self.end_ids
        }

    @cached_property
    def _can_leave(self) -> bool:
        """Whether some allowed token ends a new text, or begins what no found text has."""
        return bool(self._without(self._within).any())

    @cached_property
    def _mask(self) -> NDArray[np.int32]:
        exhausted = [
            token
            for token, prefix in self._within.items()
            if prefix.exhausted or (prefix.exhausted is None and self._after(token).is_exhausted())
        ]
        return self._without(exhausted)

    def _without(self, tokens: Iterable[int]) -> NDArray[np.int32]:
        """The grammar's mask without these, or the end tokens where they would repeat a text."""
        words = self._grammar_mask().view(np.uint32).copy()
        for token in (*tokens, *(self.end_ids if self.prefix.found else ())):
            words[token // 32] &= ~np.uint32(1 << token % 32)
        return words.view(np.int32)

    def _grammar_mask(self) -> NDArray[np.int32]:
        mask = self.grammar.mask()
        assert mask is not None
        return mask


def without_texts(
    grammar: Constraint, texts: Iterable[bytes], tokenizer: Tokenizer, end_ids: Sequence[int]
) -> Constraint | None:
    """`grammar` is a first state. None if it has no other text."""
    root = _Prefix()
    for text in texts:
        prefix = root
        for byte in text:
            prefix = prefix.children.setdefault(byte, _Prefix())
        prefix.found = True
    start = _Remaining(grammar, root, tokenizer, end_ids)
    return start if start.mask().any() else None


def _below(top: _Prefix, depth: int) -> Iterator[tuple[bytes, _Prefix]]:
    """The nodes up to `depth` bytes under `top`, each with the bytes that lead to it."""
    stack = [(b"", top)]
    while stack:
        path, prefix = stack.pop()
        for byte, child in prefix.children.items():
            yield (longer := path + bytes([byte])), child
            if len(longer) < depth:
                stack.append((longer, child))


def _spellings(tokenizer: Tokenizer) -> dict[bytes, list[int]]:
    if tokenizer not in _ids_by_spelling:
        ids: dict[bytes, list[int]] = {}
        for token in range(tokenizer.vocab_size):
            ids.setdefault(tokenizer.spelling(token), []).append(token)
        _ids_by_spelling[tokenizer] = ids
    return _ids_by_spelling[tokenizer]
