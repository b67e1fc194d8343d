"""Reading Hugging Face folders."""

import dataclasses
import re
from pathlib import Path

from gpt3dist.checkpoint.files import inside, read_json
from gpt3dist.checkpoint.generation_settings import generation_fields
from gpt3dist.checkpoint.hf_config import config_from_hf, family_of
from gpt3dist.checkpoint.lazy import Stored, equal
from gpt3dist.checkpoint.naming import Naming
from gpt3dist.checkpoint.quantized import check_scheme, pop_scales
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.safetensors_file import read_safetensors
from gpt3dist.checkpoint.torch_file import read_torch, tensors_in
from gpt3dist.errors import CheckpointError

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_STALE_BUFFERS = re.compile(
    r"(.*\.)?(h\.\d+\.attn\.(masked_)?bias|rotary_emb\.(inv_freq|cos_cached|sin_cached))"
)


def read_hf(folder: Path) -> Checkpoint:
    settings = read_json(folder / "config.json")
    config, naming = config_from_hf(settings), family_of(settings).naming
    scheme = settings.get("quantization_config") or {}
    check_scheme(scheme)
    stored, layout = _read_weights(folder)
    stored = {
        full_name(name, naming): tensor
        for name, tensor in stored.items()
        if not _STALE_BUFFERS.fullmatch(name)
    }
    if config.tied_head:
        config = dataclasses.replace(config, tied_head=_drop_tied_head(stored, naming))
    if scales := pop_scales(naming.entries(config), stored):
        layout += f", int8 ({scheme.get('quant_method', 'smoothquant')})"
    # As in transformers, config.json gives generation options only if it is alone.
    ids = {name: settings.get(name) for name in ("bos_token_id", "eos_token_id")}
    generation = read_json(folder / "generation_config.json", optional=True) or settings
    generation = ids | {name: value for name, value in generation.items() if value is not None}
    return Checkpoint(
        format="hf",
        saved_layout=f"{settings['model_type']}, {layout}",
        family=settings["model_type"],
        config=config,
        tensors=naming.unpack(config, stored, folder) | scales,
        **generation_fields(generation, config.vocab_size),
    )


def read_weight_file(path: Path) -> dict[str, Stored]:
    return read_safetensors(path) if path.suffix == ".safetensors" else tensors_in(read_torch(path))


def full_name(name: str, naming: Naming) -> str:
    """A model saved without its head lacks the first part of every name."""
    prefix = naming.layer_prefix.partition(".")[0] + "."
    inner = [*naming.modules.values(), naming.layer_prefix]
    tops = {module.split(".")[1] for module in inner if module.startswith(prefix)}
    return prefix + name if name.partition(".")[0] in tops else name


def _read_weights(folder: Path) -> tuple[dict[str, Stored], str]:
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return read_weight_file(folder / name), name
        if (index := folder / f"{name}.index.json").exists():
            files = sorted(set(read_json(index)["weight_map"].values()))
            stored: dict[str, Stored] = {}
            for file in files:
                stored |= read_weight_file(inside(index, file))
            return stored, f"{name} in {len(files)} shards"
    raise CheckpointError(f"{folder} has no {' or '.join(_WEIGHT_FILES)}, whole or with an index")


def _drop_tied_head(stored: dict[str, Stored], naming: Naming) -> bool:
    """Whether the head is tied. A file may hold either copy or both, and they may differ."""
    head, words = (f"{naming.modules[name]}.weight" for name in ("head", "word_embeddings"))
    if head not in stored:
        return True
    if not equal(stored[head], stored.setdefault(words, stored[head])):
        return False
    del stored[head]
    return True
