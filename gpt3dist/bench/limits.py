"""Measuring the read bandwidth and arithmetic peak of the processors that an engine uses."""

import time
from collections.abc import Callable
from ctypes import byref, c_int64

import torch

from gpt3dist.bench.floor import Limits
from gpt3dist.ops.native.abi import Format
from gpt3dist.ops.native.library import Engine, check, library
from gpt3dist.ops.native.memory import allocate
from gpt3dist.ops.native.weights import FORMATS
from gpt3dist.runtime.host import free_memory, usable_cores
from gpt3dist.runtime.placement import gpus
from gpt3dist.runtime.settings import Settings

BUFFER_BYTES = 1 << 30  # far more than a cache holds
TRIALS = 8
_ROUNDS = 100_000  # some tens of milliseconds


def measure_limits(settings: Settings) -> Limits:
    """For settled settings. Each figure is the best of several trials."""
    dtype, device = getattr(torch, settings.dtype), torch.device(settings.device)
    if device.type != "cpu":
        card = _torch_limits(dtype, device, BUFFER_BYTES, side=8192)
        count = min(settings.ranks, len(gpus(settings.device)))
        return Limits(count * card.bandwidth, count * card.peak)
    size = min(BUFFER_BYTES, free_memory() // 4) >> 20 << 20  # the native loop reads whole MiB
    threads = min(settings.ranks * (settings.threads or 1), usable_cores())
    if settings.backend == "native":
        return _native_limits(Format.I8 if settings.quantize else FORMATS[dtype], threads, size)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return _torch_limits(dtype, device, size, side=1024)
    finally:
        torch.set_num_threads(before)


def _native_limits(kind: Format, threads: int, size: int) -> Limits:
    engine, operations, buffer = Engine(threads), c_int64(), allocate(size)
    buffer.fill(1)  # pages that were never written are all one page of zeros

    def read() -> None:
        library().g3_read_memory(engine.handle, buffer.ctypes.data, size)

    def multiply() -> None:
        check(library().g3_do_arithmetic(engine.handle, kind, _ROUNDS, byref(operations)))

    reading, multiplying = _least_seconds(read), _least_seconds(multiply)
    return Limits(size / reading, operations.value / multiplying)


def _torch_limits(dtype: torch.dtype, device: torch.device, size: int, side: int) -> Limits:
    """Also for int8, whose products these back ends do in `dtype`. A copy reads and writes."""
    source = torch.ones(size // 2, dtype=torch.uint8, device=device)
    target, square = torch.empty_like(source), torch.randn(side, side, dtype=dtype, device=device)
    # Fetching one value waits for a GPU to finish.
    copying = _least_seconds(lambda: target.copy_(source)[0].item())
    multiplying = _least_seconds(lambda: (square @ square.T)[0, 0].item())
    return Limits(size / copying, 2 * side**3 / multiplying)


def _least_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(TRIALS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
