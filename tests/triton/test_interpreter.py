import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpt3dist.ops.triton import TritonBackend


def test_kernels_under_the_interpreter():
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("kernels")],
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_cpu_needs_the_interpreter():
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        TritonBackend(device="cpu")
