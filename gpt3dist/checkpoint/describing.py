"""What a model's settings files tell, while its weights are still on the Hub."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpt3dist.arguments import DTYPES, StrPath
from gpt3dist.checkpoint.files import read_json
from gpt3dist.checkpoint.hf import quantization_scheme, read_config
from gpt3dist.checkpoint.locate import Revision, locate, locate_adapter, resolve_tokenizer
from gpt3dist.checkpoint.lora_config import read_adapter_config
from gpt3dist.checkpoint.megatron import describe_megatron
from gpt3dist.checkpoint.meta import describe_meta
from gpt3dist.checkpoint.modelscope import describe_modelscope
from gpt3dist.checkpoint.opening import blaming, open_checkpoint
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.errors import CheckpointError
from gpt3dist.model.config import GPT3Config
from gpt3dist.text import has_tokenizer, load_tokenizer


def check_settings(folder: Path, format_name: str) -> None:
    """Refuses what can be refused before a download."""
    with blaming(folder):
        _READERS[format_name](folder)


def describe(
    model: StrPath, revision: Revision, tokenizer: StrPath | None, lora: StrPath | None
) -> tuple[str, Checkpoint]:
    """Its path, and the checkpoint; without tensors if they would have to be downloaded."""
    path, remote = locate(model, revision, weights=False)
    if lora is not None:
        lora, remote_adapter = locate_adapter(lora, weights=False)
        check_settings(Path(lora), "adapter")
        lora = None if remote_adapter else lora  # merging changes no layer's size
    if remote is None:
        return path, open_checkpoint(path, tokenizer=tokenizer, lora=lora)
    with blaming(path):
        config = _READERS[remote](Path(path))
    if config is None:
        raise CheckpointError(
            f"{model} does not describe a model outside its weight files, and inspect downloads "
            f"no weights; run `hf download {model}` first"
        )
    home = resolve_tokenizer(tokenizer) if tokenizer else path
    return path, Checkpoint(
        config=config,
        tensors={},
        format=remote,
        saved_layout="not downloaded; the figures follow from its settings",
        tokenizer=(lambda: load_tokenizer(home)) if has_tokenizer(home) else None,
    )


def _describe_hf(folder: Path) -> GPT3Config:
    settings = read_json(folder / "config.json")
    dtype = settings.get("dtype") or settings.get("torch_dtype")
    stored: dict[str, Any] = {
        "dtype": dtype if dtype in DTYPES and dtype != "auto" else "float32",
        "quantization": "int8" if quantization_scheme(settings) else None,
    }
    return dataclasses.replace(read_config(settings), **stored)


def _describe_iteration(folder: Path) -> GPT3Config | None:
    """An iteration that has no small files has no folder in the cache yet, but its run may."""
    present = next(filter(Path.is_dir, (folder, folder.parent)), None)
    return describe_megatron(present) if present else None


_READERS: dict[str, Callable[[Path], Any]] = {
    "hf": _describe_hf,
    "megatron": _describe_iteration,
    "meta": describe_meta,
    "modelscope": describe_modelscope,
    "adapter": read_adapter_config,
}
