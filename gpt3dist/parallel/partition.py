"""Dealing a dimension out to ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Partition:
    """`total` items over `parts` ranks in whole units. The last ranks may get none."""

    total: int
    parts: int
    unit: int = 1

    def __getitem__(self, rank: int) -> range:
        return range(self._start(rank), self._start(rank + 1))

    @property
    def sizes(self) -> list[int]:
        return [len(self[rank]) for rank in range(self.parts)]

    def _start(self, rank: int) -> int:
        each, extra = divmod(-(-self.total // self.unit), self.parts)
        return min((rank * each + min(rank, extra)) * self.unit, self.total)
