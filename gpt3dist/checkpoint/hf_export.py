"""Writing Hugging Face folders."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gpt3dist.checkpoint.families import config_from_hf, get_family
from gpt3dist.checkpoint.files import write_json
from gpt3dist.checkpoint.generation_settings import special_ids
from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.quantized import w8a8_scheme
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.safetensors_file import write_safetensors
from gpt3dist.checkpoint.target import Target, conformed, deinterleaved, nearest_families

SHARD_BYTES = 5_000_000_000


def to_hf(checkpoint: Checkpoint, tp: int) -> Target:
    if tp != 1:
        raise ValueError(f"Hugging Face folders are not split over ranks; tp must be 1, not {tp}")
    checkpoint, dtype = deinterleaved(checkpoint), checkpoint.config.dtype
    settings = nearest_families(checkpoint)[0]
    nearest = f"Hugging Face's nearest family, {settings['model_type']},"
    checkpoint = conformed(checkpoint, config_from_hf(settings), nearest)
    family = get_family(settings["model_type"])
    stored = family.naming.pack(checkpoint.config, checkpoint.tensors)
    settings |= {"architectures": [family.architecture], "dtype": dtype, "torch_dtype": dtype}
    entries, head = family.naming.entries(checkpoint.config), family.naming.modules["head"]
    if any(tensor.dtype == np.int8 for tensor in stored.values()):
        ignore = [
            name.removesuffix(".weight")
            for name, entry in entries.items()
            if entry.is_layer_matrix and stored[name].dtype != np.int8
        ]
        ignore += [] if f"{head}.weight_scale" in stored else [head]
        layer_class = "Conv1D" if family.naming.conv1d else "Linear"
        settings["quantization_config"] = w8a8_scheme(layer_class, ignore)

    def save(folder: Path) -> None:
        write_json(folder / "config.json", settings | special_ids(checkpoint))
        _write_shards(folder, stored)

    # A module's state_dict lists a tied head, though its file does not.
    words = stored[f"{family.naming.modules['word_embeddings']}.weight"]
    return Target([stored | {f"{head}.weight": stored.get(f"{head}.weight", words)}], save)


def _write_shards(folder: Path, stored: Mapping[str, Stored]) -> None:
    shards: list[dict[str, Stored]] = []
    total = room = 0
    for name, tensor in stored.items():
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        if size > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name], room, total = tensor, room - size, total + size
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", shards[0])
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file, shard)
        places |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    write_json(folder / "model.safetensors.index.json", index)
