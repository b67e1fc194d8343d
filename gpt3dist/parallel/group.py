"""Groups of ranks and their collectives."""

from collections.abc import Sequence

from torch import Tensor


class SingleRank:
    """The group of an unsplit model."""

    rank = 0
    size = 1

    def all_reduce(self, tensor: Tensor) -> None:
        pass

    def all_gather(self, tensor: Tensor, sizes: Sequence[int], dim: int) -> Tensor:
        return tensor
