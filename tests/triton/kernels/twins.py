"""The same tests serve the interpreter and a GPU. The twin always runs on the CPU."""

import os

import pytest
import torch

from gpt3dist.ops.interface import Norm

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = os.environ.get("GPT3DIST_TEST_DEVICE", "cpu" if INTERPRETED else "cuda")
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16

# NumPy warns of the infinities and masked lanes that a GPU computes in silence.
quiet = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def moved(value):
    if isinstance(value, torch.Tensor):
        return value.to(DEVICE, copy=True)
    return type(value)(*map(moved, value)) if hasattr(value, "_fields") else value


def random_norm(width, rms):
    return Norm(torch.randn(width) + 1, None if rms else torch.randn(width), 1e-5, rms)


def assert_close(actual, expected, dtype=F32, roundings=2):
    """Each row is within `roundings` last places of `dtype`. The fp32 limit is far below tf32's."""
    assert actual.shape == expected.shape
    error = (actual.cpu().double() - expected.double()).norm(dim=-1)
    limit = max(roundings * torch.finfo(dtype).eps, 2e-5) * expected.double().norm(dim=-1)
    assert (error <= limit).all(), f"{(error / limit).max():.2f} times the limit"
