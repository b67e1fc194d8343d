"""Copies to and from the device that do not wait for it."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 4  # words; Triton compiles a kernel again for a pointer that is off 16 bytes


def word_offsets(arrays: Sequence[np.ndarray]) -> list[int]:
    """Where each array starts in a transfer, and then the total, in 32-bit words."""
    return [0, *accumulate(-(-array.size // _ALIGNMENT) * _ALIGNMENT for array in arrays)]


def upload(
    arrays: Sequence[np.ndarray], device: torch.device, buffer: Tensor | None = None
) -> list[Tensor]:
    """Flat tensors: float32 stays as it is, and integers become int32.

    They are views of `buffer` if one is given.
    """
    *starts, total = word_offsets(arrays)
    # torch's allocator does not hand a pinned block out again until its copy has finished.
    staged = torch.empty(total, dtype=torch.int32, pin_memory=device.type == "cuda")
    words = staged.numpy()
    for start, array in zip(starts, arrays, strict=True):
        flat = array.ravel()
        words[start : start + flat.size] = flat.view(np.int32) if flat.dtype == np.float32 else flat
    target = torch.empty(total, dtype=torch.int32, device=device) if buffer is None else buffer
    target[:total].copy_(staged, non_blocking=True)
    views = [target[start : start + a.size] for start, a in zip(starts, arrays, strict=True)]
    return [
        view.view(torch.float32) if array.dtype == np.float32 else view
        for view, array in zip(views, arrays, strict=True)
    ]


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy to the host. The result waits for that copy, and not for later work."""
    if not tensor.is_cuda:
        return tensor.numpy
    target = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    target.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> np.ndarray:
        copied.synchronize()
        return target.numpy()

    return wait
