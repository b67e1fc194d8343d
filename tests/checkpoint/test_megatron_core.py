"""Runs the tests that import megatron-core, in a process of their own.

That import changes torch's list of safe globals and loads Triton, for the whole process.
"""

import subprocess
import sys
from pathlib import Path


def test_against_megatron_core():
    files = sorted(Path(__file__).parent.glob("megatron_core_*.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-Wignore", *files]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert files and result.returncode == 0, result.stdout + result.stderr
