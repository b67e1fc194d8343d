"""Measuring the read bandwidth and arithmetic peak of the processors that an engine uses."""

import time
from collections.abc import Callable
from ctypes import byref, c_int64

import numpy as np
import torch

from gpt3dist.bench.floor import HardwareLimits
from gpt3dist.ops.capabilities import CAPABILITIES
from gpt3dist.ops.native.abi import FORMATS, Format
from gpt3dist.ops.native.library import ThreadPool, check, library
from gpt3dist.ops.native.memory import allocate
from gpt3dist.runtime.host import free_memory, usable_cores
from gpt3dist.runtime.placement import gpus
from gpt3dist.runtime.settings import Settings

BUFFER_BYTES = 1 << 30  # far more than a cache holds
TRIALS = 8
_ROUNDS = 100_000  # some tens of milliseconds


def measure_limits(settings: Settings) -> HardwareLimits:
    """`auto` settings must be resolved. Each figure is the best of several trials."""
    dtype, device = getattr(torch, settings.dtype), torch.device(settings.device)
    if device.type != "cpu":
        gpu = _torch_limits(dtype, device, BUFFER_BYTES, side=8192)
        count = min(settings.ranks, len(gpus(settings.device)))
        return HardwareLimits(count * gpu.bandwidth, count * gpu.peak)
    size = min(BUFFER_BYTES, free_memory() // 4) >> 20 << 20  # the native loop reads whole MiB
    threads = min(settings.ranks * (settings.threads or 1), usable_cores())
    if not CAPABILITIES[settings.backend].uses_torch:
        kind = Format.I8 if settings.quantize else FORMATS[np.dtype(settings.dtype)]
        return _native_limits(kind, threads, size)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return _torch_limits(dtype, device, size, side=1024)
    finally:
        torch.set_num_threads(before)


def _native_limits(kind: Format, threads: int, size: int) -> HardwareLimits:
    pool, operations, buffer = ThreadPool(threads), c_int64(), allocate(size)
    buffer.fill(1)  # pages that were never written are all one page of zeros

    def read() -> None:
        library().g3_read_memory(pool.handle, buffer.ctypes.data, size)

    def multiply() -> None:
        check(library().g3_do_arithmetic(pool.handle, kind, _ROUNDS, byref(operations)))

    reading, multiplying = _least_seconds(read), _least_seconds(multiply)
    return HardwareLimits(size / reading, operations.value / multiplying)


def _torch_limits(dtype: torch.dtype, device: torch.device, size: int, side: int) -> HardwareLimits:
    """Also for int8, whose matmuls these back ends do in `dtype`. A copy reads and writes."""
    source = torch.ones(size // 2, dtype=torch.uint8, device=device)
    target, square = torch.empty_like(source), torch.randn(side, side, dtype=dtype, device=device)
    # Fetching one value waits for a GPU to finish.
    copying = _least_seconds(lambda: target.copy_(source)[0].item())
    multiplying = _least_seconds(lambda: (square @ square.T)[0, 0].item())
    return HardwareLimits(size / copying, 2 * side**3 / multiplying)


def _least_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(TRIALS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
