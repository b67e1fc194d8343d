"""Groups of ranks and their collectives."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torch.distributed import AllreduceOptions, BroadcastOptions, ProcessGroup
from torch.distributed.distributed_c10d import AllgatherOptions

from gpt3dist.ops.interface import Group, SingleRank
from gpt3dist.ops.reference.transfer import to_torch
from gpt3dist.ops.weight import Array

GroupLike: TypeAlias = Group | ProcessGroup | None


class DistributedGroup:
    """A torch.distributed group, or a bare gloo or NCCL one made without `init_process_group`.

    Its collectives also take the native back end's NumPy arrays.
    """

    def __init__(self, process_group: ProcessGroup) -> None:
        self.process_group = process_group
        self.rank, self.size = process_group.rank(), process_group.size()
        self.capturable = "nccl" in process_group.name().lower()  # in a CUDA graph

    def all_reduce(self, tensor: Array) -> None:
        tensor = to_torch(tensor)
        dense = tensor.contiguous()
        _run(self.process_group.allreduce, [dense], options=AllreduceOptions())
        if dense is not tensor:
            tensor.copy_(dense)

    def all_gather(self, tensor: Array, sizes: Sequence[int], dim: int) -> Tensor:
        """One collective into one buffer, and one copy to join the parts."""
        tensor = to_torch(tensor)
        shape = list(tensor.shape)
        shape[dim] = max(sizes)
        own = tensor.detach().contiguous()
        if sizes[self.rank] < shape[dim]:  # only parts of equal shape can be gathered
            own = tensor.new_zeros(shape)
            own.narrow(dim, 0, sizes[self.rank]).copy_(tensor.detach())
        parts = own.new_empty(len(sizes), *shape)
        if own.numel():
            gather = self.process_group._allgather_base
            _run(gather, parts.view(-1), own.view(-1), options=AllgatherOptions())
        return torch.cat([parts[rank].narrow(dim, 0, n) for rank, n in enumerate(sizes)], dim)

    def broadcast(self, tensor: Tensor) -> None:
        """From rank 0, in place. `tensor` is contiguous."""
        _run(self.process_group.broadcast, [tensor], options=BroadcastOptions())


def _run(collective: Callable[..., Any], *arguments: Any, options: Any) -> None:
    """As a synchronous call, which NCCL puts on the current stream instead of one of its own."""
    options.asyncOp = False
    if (work := collective(*arguments, options)) is not None:
        work.wait()


def as_group(group: GroupLike) -> Group:
    """None means all ranks of torch.distributed if it is initialized, and else this process."""
    if group is None:
        world = torch.distributed.group.WORLD
        return SingleRank() if world is None else DistributedGroup(world)
    # Bare gloo and NCCL groups do not derive from ProcessGroup.
    return (
        DistributedGroup(cast(ProcessGroup, group)) if callable(group.rank) else cast(Group, group)
    )
