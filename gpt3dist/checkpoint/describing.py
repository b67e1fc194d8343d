"""What a model's settings files tell, while its weights are still on the Hub."""

import dataclasses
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


def check_settings(folder: Path, *, adapter: bool) -> None:
    """Refuses what can be refused before a download."""
    with blaming(folder):
        read_adapter_config(folder) if adapter else _described(folder)


def describe(
    model: StrPath, revision: Revision, tokenizer: StrPath | None, lora: StrPath | None
) -> tuple[str, Checkpoint]:
    """Its path, and the checkpoint; without tensors if they would have to be downloaded."""
    path, has_weights = locate(model, revision, weights=False)
    if lora is not None:
        lora, has_adapter = locate_adapter(lora, weights=False)
        check_settings(Path(lora), adapter=True)
        lora = lora if has_adapter else None  # merging changes no layer's size
    if has_weights:
        return path, open_checkpoint(path, tokenizer=tokenizer, lora=lora)
    with blaming(path):
        name, config = _described(Path(path))
    if config is None:
        raise CheckpointError(
            f"{model} does not describe a model outside its weight files, and inspect downloads "
            f"no weights; run `hf download {model}` first"
        )
    home = resolve_tokenizer(tokenizer) if tokenizer else path
    return path, Checkpoint(
        config=config,
        tensors={},
        format=name,
        saved_layout="not downloaded; the figures follow from its settings",
        tokenizer=(lambda: load_tokenizer(home)) if has_tokenizer(home) else None,
    )


def _described(folder: Path) -> tuple[str, GPT3Config | None]:
    settings = read_json(folder / "config.json", optional=True)
    if settings.get("model_type") == "gpt3":
        return "modelscope", describe_modelscope(folder)
    if not settings and (folder / "params.json").exists():
        return "meta", describe_meta(folder)
    if not settings:
        return "megatron", describe_megatron(folder)
    dtype = settings.get("dtype") or settings.get("torch_dtype")
    stored: dict[str, Any] = {
        "dtype": dtype if dtype in DTYPES and dtype != "auto" else "float32",
        "quantization": "int8" if quantization_scheme(settings) else None,
    }
    return "hf", dataclasses.replace(read_config(settings), **stored)
