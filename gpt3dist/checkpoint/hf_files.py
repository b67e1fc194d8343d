"""Which files of a Hugging Face folder hold the weights. Nothing here imports torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpt3dist.errors import CheckpointError, unsupported

INDEX = ".index.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def weight_files(settings: Mapping[str, Any]) -> list[str]:
    """The first of these that exists holds the weights or their index, as in transformers."""
    if (named := settings.get("transformers_weights")) is None:
        return [
            name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX)
        ]
    if not isinstance(named, str) or Path(named).name != named:
        raise unsupported("transformers_weights", named)
    return [named]


def shards_by_tensor(index: Mapping[str, Any], path: Path) -> dict[str, str]:
    places = index.get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(file, str) for file in places.values()):
        raise CheckpointError(f"{path} has no weight_map from tensors to files")
    return places
