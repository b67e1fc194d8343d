import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpt3dist.ops.triton import TritonBackend

pytestmark = pytest.mark.timeout(900)  # each runs a whole suite, whose tests have their own limits


def interpret(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_kernels_under_the_interpreter():
    interpret("triton/kernels")


def test_the_cuda_branches_on_a_pretend_card():
    """Other ranks are processes, which would not see the card."""
    tests = "test_graphs or test_selection or are_queued or torch_back_end"
    places = "gpu", "triton/kernels"
    interpret(
        "-p",
        "pretend_card",
        *places,
        "-k",
        f"({tests}) and not (nccl or tp2 or another_thread or largest or test_best)",
    )


def test_the_cpu_needs_the_interpreter():
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        TritonBackend(device="cpu")
