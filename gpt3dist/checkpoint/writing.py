"""Streaming tensors into files, and folders that appear complete or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from gpt3dist.checkpoint.lazy import Stored, row_blocks
from gpt3dist.errors import CheckpointError


def fill(path: Path, places: Iterable[tuple[int, Stored]]) -> None:
    """Writes each tensor at its byte offset, a few megabytes at a time."""
    with path.open("r+b") as file:
        for offset, tensor in places:
            file.seek(offset)
            for index in row_blocks(tensor):
                block = tensor[index].detach().cpu().contiguous().flatten()
                file.write(block.view(torch.uint8).numpy().data)


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A scratch folder that becomes `out` if the block ends without an error."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} already exists; give a new or empty folder")
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.partial-", dir=out.parent) as scratch:
        folder = Path(scratch, "new")  # unlike its private parent, it gets the usual permissions
        folder.mkdir()
        yield folder
        os.rename(folder, out)  # fails rather than replace a folder that has gained files
