"""Runs a gpt3dist command from a clone, with the clone's .venv if this Python cannot."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEEDED = ("click", "torch", "tokenizers", "sentencepiece", "llguidance", "safetensors", "psutil")


def launch(command: str) -> None:
    if not all(map(find_spec, NEEDED)):
        python = ROOT / ".venv" / "bin" / "python"
        if not python.exists() or Path(sys.prefix).resolve() == (ROOT / ".venv").resolve():
            print(f"error: gpt3dist is not set up yet; run `make` in {ROOT}", file=sys.stderr)
            sys.exit(2)
        os.execv(python, [str(python), *sys.argv])
    sys.path[0] = str(ROOT)  # in place of this folder
    from gpt3dist.cli import main

    main([command, *sys.argv[1:]], prog_name="gpt3dist")
