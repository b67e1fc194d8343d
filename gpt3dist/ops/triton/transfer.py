"""Copying results to the host without waiting for the GPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy to the host. The result waits for that copy, and not for later work."""
    if not tensor.is_cuda:
        return tensor.clone().numpy
    target = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    target.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> np.ndarray:
        copied.synchronize()
        return target.numpy()

    return wait
