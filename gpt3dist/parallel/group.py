"""Groups of ranks and their collectives."""

from collections.abc import Sequence
from typing import TypeAlias, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from gpt3dist.ops.interface import Group

GroupLike: TypeAlias = Group | ProcessGroup | None


class SingleRank:
    """The group of an unsplit model."""

    rank = 0
    size = 1
    capturable = True

    def all_reduce(self, tensor: Tensor) -> None:
        pass

    def all_gather(self, tensor: Tensor, sizes: Sequence[int], dim: int) -> Tensor:
        return tensor


class DistributedGroup:
    """A torch.distributed group, or a bare gloo or NCCL one made without `init_process_group`."""

    def __init__(self, process_group: ProcessGroup) -> None:
        self.process_group = process_group
        self.rank, self.size = process_group.rank(), process_group.size()
        self.capturable = "nccl" in process_group.name().lower()  # in a CUDA graph

    def all_reduce(self, tensor: Tensor) -> None:
        dense = tensor.contiguous()
        self.process_group.allreduce([dense]).wait()
        if dense is not tensor:
            tensor.copy_(dense)

    def all_gather(self, tensor: Tensor, sizes: Sequence[int], dim: int) -> Tensor:
        # gloo gathers equal shapes only, so every rank pads its part to the widest.
        shape = list(tensor.shape)
        shape[dim] = max(sizes)
        padded = tensor.new_zeros(shape)
        padded.narrow(dim, 0, sizes[self.rank]).copy_(tensor)
        parts = [torch.empty_like(padded) for _ in sizes]
        if padded.numel():
            self.process_group.allgather([parts], [padded]).wait()
        return torch.cat([p.narrow(dim, 0, n) for p, n in zip(parts, sizes, strict=True)], dim)


def as_group(group: GroupLike) -> Group:
    """None means all ranks of torch.distributed if it is initialized, and else this process."""
    if group is None:
        world = torch.distributed.group.WORLD
        return SingleRank() if world is None else DistributedGroup(world)
    # Bare gloo and NCCL groups do not derive from ProcessGroup.
    return (
        DistributedGroup(cast(ProcessGroup, group)) if callable(group.rank) else cast(Group, group)
    )
