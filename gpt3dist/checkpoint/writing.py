"""Streaming tensors into files, and folders that appear complete or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from gpt3dist.checkpoint.lazy import Stored, row_blocks
from gpt3dist.errors import CheckpointError

_WRITERS = 3  # so that reading, rearranging and writing overlap


def fill(path: Path, places: Iterable[tuple[int, Stored]]) -> None:
    """Writes each tensor at its byte offset, a few megabytes at a time."""

    def write(place: tuple[int, Stored]) -> None:
        offset, tensor = place
        with path.open("r+b") as file:
            file.seek(offset)
            for index in row_blocks(tensor):
                block = tensor[index].detach().cpu().contiguous().flatten()
                file.write(block.view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(_WRITERS) as writers:
        list(writers.map(write, places))


def require_new_folder(out: Path) -> None:
    try:
        taken = out.exists() and (not out.is_dir() or any(out.iterdir()))
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error.strerror}") from error
    if taken:
        raise CheckpointError(f"{out} already exists; give a new or empty folder")


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A scratch folder that becomes `out` if the block ends without an error."""
    require_new_folder(out)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    in_place = out.is_mount() or out == Path.cwd()  # these cannot be replaced by a rename
    home = out if in_place else out.parent
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.partial-", dir=home) as scratch:
        folder = Path(scratch, "new")  # unlike its private parent, it gets the usual permissions
        folder.mkdir()
        yield folder
        if not in_place:
            os.rename(folder, out)  # fails rather than replace a folder that has gained files
        elif len(os.listdir(out)) > 1:
            raise CheckpointError(f"{out} gained files during the export; give an empty folder")
        else:
            # The weights go last, so that nothing opens the folder early.
            for path in sorted(folder.iterdir(), key=lambda path: path.lstat().st_mtime_ns):
                path.rename(out / path.name)
