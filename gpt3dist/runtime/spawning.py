"""Starting a clean interpreter that finds the caller's packages."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_START = (
    "import importlib, json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "importlib.import_module(sys.argv[1]).main(**json.loads(sys.argv[3]))"
)


def fill_standard_descriptors() -> None:
    """Call before making descriptors for `spawn`: in a daemon they could be numbered 0 to 2."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def spawn(module: str, descriptors: Sequence[int], **arguments: Any) -> subprocess.Popen[bytes]:
    """Runs the module's `main` in a session of its own, so that Ctrl-C reaches the caller alone."""
    path = [*map(str, sys.path)]
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _START, module, json.dumps(path), json.dumps(arguments)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # numpy's idle threads would spin
    )
