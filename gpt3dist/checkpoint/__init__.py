"""Checkpoints in any supported format, read into one naming and written back out."""

import importlib
from typing import TYPE_CHECKING, Any

from gpt3dist.checkpoint.locate import resolve, resolve_tokenizer

if TYPE_CHECKING:
    from gpt3dist.checkpoint.exporting import convert, export, state_dict
    from gpt3dist.checkpoint.opening import open_checkpoint
    from gpt3dist.checkpoint.record import Checkpoint

__all__ = [
    "Checkpoint",
    "convert",
    "export",
    "open_checkpoint",
    "resolve",
    "resolve_tokenizer",
    "state_dict",
]

# These import torch, so they are loaded on first use.
_HOMES = {
    "Checkpoint": "record",
    "open_checkpoint": "opening",
    **dict.fromkeys(("convert", "export", "state_dict"), "exporting"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
