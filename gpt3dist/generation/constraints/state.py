"""What sampling and beam search see of a constraint."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray


class Constraint(ABC):
    """An immutable state: beams fork it by sharing it.

    Exactly one of `allowed` and `mask` is not None, and its array is read-only. An end token is
    allowed where the text is complete, and nowhere else.
    """

    __slots__ = ()

    @abstractmethod
    def advance(self, token: int) -> "Constraint":
        """The state after `token`.

        A ValueError if it is not allowed, no token can follow it, or a grammar outgrows its limits.
        """

    def allowed(self) -> NDArray[np.int32] | None:
        """The ids that may come next, ascending."""
        return None

    def mask(self) -> NDArray[np.int32] | None:
        """[ceil(vocab_size / 32)]: id i may come next if bit i % 32 of word i // 32 is set."""
        return None

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """About how much memory it holds."""

    @property
    def count(self) -> int:
        """The number of distinct choices that can still be reached."""
        raise TypeError("Only choices can be counted")

    @property
    def longest(self) -> int:
        """The most tokens that any choice has, its end token included."""
        raise TypeError("Only choices can be counted")

    def capacity(self, token: int) -> int:
        """The number of distinct choices that can be reached through `token`; 1 for the end."""
        raise TypeError("Only choices can be counted")
