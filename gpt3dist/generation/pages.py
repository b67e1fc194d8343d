"""Who holds which KV pages, and which of them hold a prompt prefix that can be used again."""

import itertools
from array import array
from collections import OrderedDict
from dataclasses import dataclass

ROOT = 0  # the prefix before the first page
_FEWEST_KEPT, _MOST_KEPT = 32, 1024  # pages


@dataclass(slots=True)
class _Prefix:
    key: tuple[int, bytes]  # the serial of the prefix before, and this page's tokens
    serial: int
    page: int
    holders: int = 1


class PagePool:
    """Pages that were used before come first, since an untouched page takes no memory.

    Some prefixes that nobody holds are kept even if that touches new pages: a few at first, and
    twice as many each time that a prompt asks for one that was dropped not long ago.
    """

    def __init__(self, size: int) -> None:
        self.size, self._keep = size, _FEWEST_KEPT
        self.touched = 0
        self._free: list[int] = []
        self._by_key: dict[tuple[int, bytes], _Prefix] = {}
        self._by_page: dict[int, _Prefix] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._dropped: OrderedDict[tuple[int, bytes], None] = OrderedDict()
        self._serials = itertools.count(ROOT + 1)

    @property
    def in_use(self) -> int:
        return self.touched - len(self._free) - len(self._idle)

    def allocate(self) -> int:
        if not self._free and (len(self._idle) > self._keep or self.touched == self.size):
            self._evict()
        if self._free:
            return self._free.pop()
        self.touched += 1
        return self.touched - 1

    def release(self, page: int) -> None:
        prefix = self._by_page.get(page)
        if prefix is None:
            self._free.append(page)
            return
        prefix.holders -= 1
        if not prefix.holders:
            self._idle[page] = None

    def acquire(self, before: int, tokens: array) -> tuple[int, int] | None:
        """The page that holds `tokens` after prefix `before`, and the longer prefix's serial."""
        key = before, tokens.tobytes()
        prefix = self._by_key.get(key)
        if prefix is None:
            if key in self._dropped:
                del self._dropped[key]
                self._keep = min(2 * self._keep, _MOST_KEPT)
            return None
        prefix.holders += 1
        self._idle.pop(prefix.page, None)
        return prefix.page, prefix.serial

    def publish(self, before: int, tokens: array, page: int) -> int:
        """Offer a page that is full, or that the step being planned fills. Returns its serial."""
        key = before, tokens.tobytes()
        if key not in self._by_key:
            self._by_key[key] = self._by_page[page] = _Prefix(key, next(self._serials), page)
        return self._by_key[key].serial

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        key = self._by_page.pop(page).key
        del self._by_key[key]
        self._dropped[key] = None
        if len(self._dropped) > _MOST_KEPT:
            self._dropped.popitem(last=False)
        self._free.append(page)
