"""Showing how far a rank has got with loading its shard."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gpt3dist.model.layout import Shard, StoredTensor, canonical_tensors


@contextmanager
def loading_bar(
    tensors: Mapping[str, StoredTensor], shard: Shard, shown: bool
) -> Iterator[Mapping[str, StoredTensor]]:
    """A bar on a terminal. The ranks load side by side, so rank 0 stands for them all."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield tensors
        return
    from tqdm import tqdm

    specs = canonical_tensors(shard.config)
    sizes = {name: math.prod(spec.shape) for name, spec in specs.items() if shard.holds(name)}
    with tqdm(
        desc="loading", total=sum(sizes.values()), unit=" weights", unit_scale=True, leave=False
    ) as bar:
        yield _Watched(tensors, lambda name: bar.update(sizes.get(name, 0)))


class _Watched(Mapping[str, StoredTensor]):
    """Calls `advance` the first time that each tensor is asked for."""

    def __init__(self, tensors: Mapping[str, StoredTensor], advance: Callable[[str], Any]) -> None:
        self._tensors, self._advance, self._unread = tensors, advance, set(tensors)

    def __getitem__(self, name: str) -> StoredTensor:
        if name in self._unread:
            self._unread.remove(name)
            self._advance(name)
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
