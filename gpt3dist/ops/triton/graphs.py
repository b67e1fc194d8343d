"""Recording a step once and replaying it."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Replay = Callable[[], None]

_capturing = threading.Lock()  # torch allows one capture at a time in a process


class GraphRecorder:
    """CUDA graphs that share one memory pool, since only one of them runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Replay) -> Replay:
        """`step` must keep no tensor that it allocates, and be harmless to run twice."""
        # Kernels compile, and cuBLAS makes its workspace for this stream, outside the capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # "thread_local" lets other threads, such as NCCL's watchdog, use CUDA meanwhile.
        capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
        with _capturing, _collector_paused(), capture:
            step()
        return graph.replay


def record_on_cpu(step: Replay) -> Replay:
    """Like a graph, this sees a later step only through the memory that the first one used."""
    step()
    return step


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
