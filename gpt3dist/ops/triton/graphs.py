"""Capturing a step as a CUDA graph, without waiting for the GPU or disturbing other threads."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")

_capturing = threading.Lock()  # torch allows one capture at a time in a process


class GraphRecorder:
    """CUDA graphs that share one memory pool, since only one of them runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []  # failed ones too, to keep the pool alive

    def __call__(self, step: Callable[[], T]) -> Callable[[], T]:
        """`step` must have run before, so that its kernels are compiled.

        Each replay returns the tensors that the capture returned. They hold its results until
        any graph of this recorder runs again.
        """
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # torch.cuda.graph would synchronize and empty the allocator's cache in mid-service.
        with _capturing, _collector_paused(), torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # this stream's workspace is no graph's memory
            with _default_generator_set_aside(self._stream.device):
                # "thread_local" lets other threads, such as NCCL's watchdog, use CUDA meanwhile.
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()

        def replay() -> T:
            graph.replay()
            return result

        return replay


def record_on_cpu(step: Callable[[], T]) -> Callable[[], T]:
    """Like a graph, `step` sees later steps only through the memory that it was given."""
    return step


@contextmanager
def _default_generator_set_aside(device: torch.device) -> Iterator[None]:
    """Before torch 2.13, a capture claims the default generator's state until it ends, and a
    random call in another thread raises. Our steps draw nothing, so it claims a spare state."""
    generator = torch.cuda.default_generators[device.index]
    state, spare = generator.graphsafe_get_state(), torch.Generator(device)
    spare.seed()
    generator.graphsafe_set_state(spare)
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Destroying a dead engine's graphs in mid-capture would spoil the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
