"""A list of allowed strings as a trie of tokens, held in three flat arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpt3dist.errors import Argument, ArgumentError, ArgumentTypeError
from gpt3dist.generation.constraints.spelling import Speller
from gpt3dist.generation.constraints.state import Constraint
from gpt3dist.text.tokenizer import Tokenizer, utf8

MAX_CHOICES = 10_000_000
MAX_CHOICE_CHARACTERS = 16_384
MAX_TOTAL_CHARACTERS = 256 * 2**20
_CHOICES = Argument("choices")
_BATCH = 4096  # choices tokenized at a time, which bounds the Python objects alive


@dataclass(frozen=True, eq=False)
class _Trie:
    """Nodes in breadth-first order, siblings by token. Every choice ends in an end-token leaf."""

    tokens: NDArray[np.int32]  # [nodes] the token that leads to a node
    leaves: NDArray[np.int32]  # [nodes] the choices under it
    children: NDArray[np.int32]  # [nodes + 1] node i has children[i] up to children[i + 1]
    depth: int


@dataclass(frozen=True, slots=True)
class _Choices(Constraint):
    trie: _Trie
    node: int

    def advance(self, token: int) -> Constraint:
        if (child := self._child(token)) is None:
            raise ValueError(f"Token {token} continues none of the choices")
        return _Choices(self.trie, child)

    def allowed(self) -> NDArray[np.int32]:
        children = self.trie.children
        return self.trie.tokens[children.item(self.node) : children.item(self.node + 1)]

    @property
    def nbytes(self) -> int:
        return 1024 + 3 * self.trie.tokens.nbytes

    @property
    def count(self) -> int:
        return self.trie.leaves.item(self.node)

    @property
    def longest(self) -> int:
        return self.trie.depth

    def capacity(self, token: int) -> int:
        child = self._child(token)
        return 0 if child is None else self.trie.leaves.item(child)

    def _child(self, token: int) -> int | None:
        allowed = self.allowed()
        place = int(allowed.searchsorted(np.int32(token)))  # an int would widen the whole array
        if place == len(allowed) or allowed.item(place) != token:
            return None
        return self.trie.children.item(self.node) + place


def compile_choices(
    tokenizer: Tokenizer, vocab_size: int, end_ids: tuple[int, ...], choices: tuple[str, ...]
) -> Constraint:
    texts = _distinct(choices)
    speller = Speller(tokenizer, vocab_size, end_ids)
    try:
        batches = [speller.spell(texts[n : n + _BATCH]) for n in range(0, len(texts), _BATCH)]
    except ValueError as error:
        raise ArgumentError(_CHOICES, f": {error}") from error
    tokens, lengths = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    del batches
    ends = lengths.cumsum()
    starts = ends - lengths + np.arange(len(lengths))
    return _Choices(_build(np.insert(tokens, ends, end_ids[0]), starts, end_ids[0], vocab_size), 0)


def _distinct(choices: tuple[str, ...]) -> list[str]:
    if not 0 < len(choices) <= MAX_CHOICES:
        raise ArgumentError(
            _CHOICES, f" must hold 1 to {MAX_CHOICES:,} strings, not {len(choices):,}"
        )
    for kind in set(map(type, choices)):
        if not issubclass(kind, str):
            raise ArgumentTypeError(_CHOICES, f" must hold strings, not {kind.__name__}")
    lengths = np.fromiter(map(len, choices), np.int64, len(choices))
    if lengths.max() > MAX_CHOICE_CHARACTERS or lengths.sum() > MAX_TOTAL_CHARACTERS:
        raise ArgumentError(
            _CHOICES,
            f" may have {MAX_CHOICE_CHARACTERS:,} characters each and "
            f"{MAX_TOTAL_CHARACTERS:,} in all; these have up to {lengths.max():,} and "
            f"{lengths.sum():,}",
        )
    for index, choice in enumerate(choices):
        if not choice.isascii():
            utf8(choice, f"choices[{index}]")
    return list(dict.fromkeys(choices))


def _build(tokens: NDArray[np.int32], at: NDArray[np.int64], end: int, vocab_size: int) -> _Trie:
    """One sort for each depth. `at` is where each unfinished choice stands in `tokens`."""
    labels, leaves, fanouts = [np.array([end], np.int32)], [np.array([len(at)], np.int32)], []
    parents = np.zeros(len(at), np.int64)  # each choice's node, counted within its depth
    while len(at):
        keys = parents * vocab_size + tokens[at]
        order = keys.argsort(kind="stable")  # adaptive: the keys are already sorted by parent
        keys, at = keys[order], at[order]
        new = np.diff(keys, prepend=-1) != 0
        above, label = np.divmod(keys[new], vocab_size)
        fanouts.append(np.bincount(above, minlength=len(labels[-1])).astype(np.int32))
        labels.append(label.astype(np.int32))
        leaves.append(np.diff(new.nonzero()[0], append=len(keys)).astype(np.int32))
        going = tokens[at] != end
        parents, at = (new.cumsum() - 1)[going], at[going] + 1
    counts = np.concatenate([np.ones(1, np.int32), *fanouts, np.zeros_like(labels[-1])])
    children = counts.cumsum(dtype=np.int32)
    trie = _Trie(np.concatenate(labels), np.concatenate(leaves), children, len(fanouts))
    trie.tokens.flags.writeable = False
    return trie
