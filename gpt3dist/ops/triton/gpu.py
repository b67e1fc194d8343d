"""What launches need to know about the GPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

_COUNTERS = 4096  # a launch is split only while it has fewer tiles than a GPU runs at once


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_memory: int  # bytes that one program may use
    overlap: bool  # programmatic dependent launch, from compute capability 9.0 on
    counters: Tensor  # int32, zero between kernels; see `arrives_last`


def describe(device: torch.device) -> Gpu:
    """The interpreter gets a small GPU, so that small tests still split their work."""
    counters = torch.zeros(_COUNTERS, dtype=torch.int32, device=device)
    if device.type != "cuda":
        return Gpu(2, 99 * 1024, False, counters)
    found = torch.cuda.get_device_properties(device)
    shared_memory = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(found.multi_processor_count, shared_memory, found.major >= 9, counters)
