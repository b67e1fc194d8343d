"""NumPy arrays as torch tensors: views of weights, and a step's inputs in one transfer."""

from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from gpt3dist.ops.weight import BFLOAT16, Array

_ALIGNMENT = 4  # words; Triton compiles a kernel again for a pointer that is off 16 bytes


def to_torch(array: Array) -> Tensor:
    """A view that must not be written to. A tensor is detached."""
    if isinstance(array, Tensor):
        return array.detach()
    if array.dtype == BFLOAT16:
        return to_torch(array.view(np.int16)).view(torch.bfloat16)
    if not array.flags.aligned:  # as in old checkpoint files; torch's kernels assume alignment
        array = array.copy(order="K")
    if not array.flags.writeable:  # torch has no read-only tensors, and would warn
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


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
    staged = torch.empty(total, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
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


def ramps(counts: np.ndarray) -> np.ndarray:
    """0 to n - 1 for each n of `counts`, joined: the index of each item within its run."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
