"""A catalogue as a trie of tokens, held in flat arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gpt3dist.errors import Argument, ArgumentError
from gpt3dist.generation.constraints.catalogue import CHOICES, Catalogue
from gpt3dist.generation.constraints.spelling import Speller
from gpt3dist.generation.constraints.state import Constraint
from gpt3dist.text.tokenizer import Tokenizer

_BATCH = 4096  # choices tokenized at a time, which bounds the Python objects alive

Ints = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class _Trie:
    """Nodes in breadth-first order, siblings by token. Every choice ends in an end-token leaf.

    Entries with the same tokens share a leaf, and the first of them stands for all.
    """

    tokens: Ints  # [nodes] the token that leads to a node; the root has the end token
    leaves: Ints  # [nodes] the number of leaves under a node, but for a leaf, ~(its entry's index)
    children: Ints  # [nodes + 1] node i has children[i] up to children[i + 1]
    leaf_of: Ints  # [entries]
    depth: int


@dataclass(frozen=True, slots=True)
class _Exclusion:
    """Laid over a shared trie, so its size is that of the excluded entries alone."""

    removed: Mapping[int, int] = field(default_factory=dict)  # node: excluded leaves under it
    allowed: Mapping[int, Ints] = field(default_factory=dict)  # of nodes that lost a child


@dataclass(frozen=True, slots=True)
class Choices(Constraint):
    trie: _Trie
    node: int = 0
    exclusion: _Exclusion | None = None

    def advance(self, token: int) -> Constraint:
        if (child := self._child(self.node, token)) is None:
            raise ValueError(f"Token {token} continues none of the choices")
        return Choices(self.trie, child, self.exclusion)

    def allowed(self) -> Ints:
        if self.exclusion and self.node in self.exclusion.allowed:
            return self.exclusion.allowed[self.node]
        children = self.trie.children
        return self.trie.tokens[children.item(self.node) : children.item(self.node + 1)]

    @property
    def nbytes(self) -> int:
        return 1024 + 3 * self.trie.tokens.nbytes + self.trie.leaf_of.nbytes

    @property
    def count(self) -> int:
        return self._leaves(self.node)

    @property
    def longest(self) -> int:
        return self.trie.depth

    def capacity(self, token: int) -> int:
        child = self._child(self.node, token)
        return 0 if child is None else self._leaves(child)

    def index_of(self, tokens: Sequence[int]) -> int | None:
        """The entry that has exactly these tokens, which may leave out the end token."""
        node, end = self.node, self.trie.tokens.item(0)
        for token in tokens if tokens and tokens[-1] == end else (*tokens, end):
            if (child := self._child(node, token)) is None:
                return None
            node = child
        return ~self.trie.leaves.item(node)

    def without(self, indices: Sequence[int]) -> "Choices":
        """The first state, with these entries excluded. The trie is shared and unchanged."""
        trie, exclude = self.trie, Argument("exclude")
        if (index := max(indices, default=0)) >= len(trie.leaf_of):
            problem = f" holds {index}, but there are only {len(trie.leaf_of):,} choices"
            raise ArgumentError(exclude, problem)
        level = np.unique(trie.leaf_of[[*indices]])
        ancestors = [level]
        while len(level := level[level > 0]):
            ancestors.append(level := self._parents(level))
        nodes, counts = np.unique(np.concatenate(ancestors), return_counts=True)
        emptied = nodes[counts == np.maximum(trie.leaves[nodes], 1)]
        if len(emptied) and emptied[0] == 0:
            raise ArgumentError(exclude, " leaves none of the choices")
        parents, starts = np.unique(self._parents(emptied), return_index=True)
        allowed = {}
        for parent, gone in zip(parents.tolist(), np.split(emptied, starts[1:]), strict=False):
            first, last = trie.children[parent : parent + 2]
            allowed[parent] = np.delete(trie.tokens[first:last], gone - first)
        removed = dict(zip(nodes.tolist(), counts.tolist(), strict=True))
        return Choices(trie, 0, _Exclusion(removed, allowed))

    def _parents(self, nodes: Ints) -> Ints:
        return (self.trie.children.searchsorted(nodes, "right") - 1).astype(np.int32)

    def _leaves(self, node: int) -> int:
        removed = self.exclusion.removed.get(node, 0) if self.exclusion else 0
        return max(self.trie.leaves.item(node), 1) - removed

    def _child(self, node: int, token: int) -> int | None:
        first = self.trie.children.item(node)
        tokens = self.trie.tokens[first : self.trie.children.item(node + 1)]
        place = int(tokens.searchsorted(np.int32(token)))  # an int would widen the whole array
        if place == len(tokens) or tokens.item(place) != token:
            return None
        return None if self.exclusion and not self._leaves(first + place) else first + place


def compile_choices(
    tokenizer: Tokenizer | None, vocab_size: int, end_ids: tuple[int, ...], catalogue: Catalogue
) -> Choices:
    """Only entries that are strings need the tokenizer."""
    tokens, lengths = catalogue.tokens, catalogue.lengths
    if (token := tokens.max(initial=0)) >= vocab_size:
        raise ArgumentError(CHOICES, f" holds {token}, but the vocabulary has {vocab_size} ids")
    for token in end_ids:
        if token in tokens:
            raise ArgumentError(CHOICES, f" holds the end token {token}; leave it out of entries")
    if texts := catalogue.texts:
        assert tokenizer is not None
        speller = Speller(tokenizer, vocab_size, end_ids)
        try:
            parts = [speller.spell([*texts[n : n + _BATCH]]) for n in range(0, len(texts), _BATCH)]
        except ValueError as error:
            raise ArgumentError(CHOICES, f": {error}") from error
        tokens, lengths = map(np.concatenate, zip((tokens, lengths), *parts, strict=True))
        del parts
    # The id lists come first in `tokens` and then the strings; each gets its end token.
    ends = lengths.cumsum(dtype=np.int32)
    starts = ends - lengths + np.arange(len(lengths), dtype=np.int32)
    entries = catalogue.is_text.argsort(kind="stable").astype(np.int32)
    tokens = np.insert(tokens, ends, end_ids[0])
    return Choices(_build(tokens, starts, entries, end_ids[0], vocab_size))


def _build(tokens: Ints, at: Ints, entries: Ints, end: int, vocab_size: int) -> _Trie:
    """One sort for each depth. `at` is where each of the unfinished `entries` is in `tokens`."""
    leaf_of = np.empty(len(at), np.int32)
    labels, leaves, fanouts = [np.array([end], np.int32)], [np.zeros(1, np.int32)], []
    parents = np.zeros(len(at), np.int32)  # each entry's node, counted within its depth
    first_node = 1  # of the next depth
    while len(at):
        keys = parents * np.int64(vocab_size) + tokens[at]
        if (keys[1:] < keys[:-1]).any():  # deep in the trie, most nodes have a single child
            order = keys.argsort()
            keys, at, entries = keys[order], at[order], entries[order]
            del order
        is_new = np.concatenate(([True], keys[1:] != keys[:-1]))
        del keys
        # Sorting by key left `parents` as it was, since it is the key's high part and ascends.
        fanouts.append(np.bincount(parents[is_new], minlength=len(labels[-1])).astype(np.int32))
        level, nodes = tokens[at], is_new.cumsum(dtype=np.int32) - 1
        labels.append(level[is_new])
        leaves.append(~np.minimum.reduceat(entries, is_new.nonzero()[0]))
        going = level != end
        leaf_of[entries[~going]] = first_node + nodes[~going]
        first_node += len(labels[-1])
        parents, at, entries = nodes[going], at[going] + 1, entries[going]
    for depth in reversed(range(len(fanouts))):  # inner nodes add up their children's leaves
        inner, fanout = fanouts[depth] > 0, fanouts[depth]
        firsts = (fanout.cumsum(dtype=np.int32) - fanout)[inner]
        leaves[depth][inner] = np.add.reduceat(np.maximum(leaves[depth + 1], 1), firsts)
    counts = np.concatenate([np.ones(1, np.int32), *fanouts, np.zeros_like(labels[-1])])
    children = counts.cumsum(dtype=np.int32, out=counts)
    trie = _Trie(np.concatenate(labels), np.concatenate(leaves), children, leaf_of, len(fanouts))
    trie.tokens.flags.writeable = False
    return trie
