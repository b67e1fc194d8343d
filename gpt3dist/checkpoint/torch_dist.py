"""Megatron's `torch_dist` container: global tensors stored as chunks in a few large files."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.files import damaged, inside, read_json, require_bytes
from gpt3dist.checkpoint.lazy import Index, Lazy, Stored
from gpt3dist.checkpoint.pickles import InertUnpickler, attributes
from gpt3dist.checkpoint.torch_file import PICKLE_FAULTS, read_torch
from gpt3dist.errors import CheckpointError, unsupported

_TRAINING_STATE = re.compile(r"(^|\.)(optimizer|rng_state|rerun_state_machine)\b|_extra_state")
_STACKED = re.compile(r"decoder\.layers\.(?!\d)")
_COMMON = "common_state/shard_0_1"

Place = tuple[Path, int, int]  # file, first byte, byte count


def read_torch_dist(folder: Path) -> tuple[dict[str, Any], dict[str, Stored]]:
    """What was saved beside the tensors (`args`), and the model's state with layers unstacked."""
    settings = read_json(folder / "metadata.json", optional=True)
    if (backend := settings.get("sharded_backend", "torch_dist")) != "torch_dist":
        raise unsupported("sharded_backend", backend)
    entries, places = _read_index(folder)
    ends: dict[Path, int] = defaultdict(int)
    for path, start, length in places.values():
        ends[path] = max(ends[path], start + length)
    for path, end in ends.items():
        require_bytes(path, end)

    state: dict[str, Stored] = {}
    for key, entry in entries.items():
        state |= _tensors(key, entry, places)
    for gate in [name for name in state if name.endswith("_w") and name[:-1] + "v" in state]:
        state[gate[:-2]] = lazy.join([state.pop(gate), state.pop(gate[:-1] + "v")])
    if (_COMMON, None) in places:  # megatron-core 0.19 and later
        return read_torch(*places[_COMMON, None])[0], state
    return read_torch(folder / "common.pt") if (folder / "common.pt").exists() else {}, state


def _read_index(folder: Path) -> tuple[dict[str, Any], dict[tuple[str, Any], Place]]:
    path = folder / ".metadata"
    require_bytes(path, 1)
    try:
        with path.open("rb") as file:
            metadata = attributes(InertUnpickler(file).load())
        entries = {
            key: entry.state
            for key, entry in metadata["state_dict_metadata"].items()
            if "size" in (entry.state or ()) and not _TRAINING_STATE.search(key)
        }
        items = [(key.state, place.state) for key, place in metadata["storage_data"].items()]
    except PICKLE_FAULTS as error:
        raise damaged(path, error) from error
    file_at = functools.cache(lambda name: inside(path, name))
    return entries, {
        (key["fqn"], key.get("offset")): (file_at(at["relative_path"]), at["offset"], at["length"])
        for key, at in items
        if key["fqn"] in entries or key["fqn"] == _COMMON
    }


def _tensors(
    key: str, entry: Mapping[str, Any], places: Mapping[tuple[str, Any], Place]
) -> dict[str, Stored]:
    properties = entry["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    lead = 1 if _STACKED.match(key) else 0  # the first dimension counts layers
    tiles = defaultdict(list)
    for chunk in map(attributes, entry["chunks"]):
        corner, shape = chunk["offsets"], chunk["sizes"]
        if (key, corner) in places and all(shape):
            read = _chunk_reader(places[key, corner], shape[lead:], dtype)
            tiles[corner[:lead]].append((corner[lead:], Lazy(shape[lead:], dtype, read)))
    tensors: dict[str, Stored] = {}
    for layer in [(index,) for index in range(entry["size"][0])] if lead else [()]:
        name = _STACKED.sub(f"decoder.layers.{layer[0]}.", key) if layer else key
        shape = entry["size"][lead:]
        if sum(math.prod(tile.shape) for _, tile in tiles[layer]) != math.prod(shape):
            raise CheckpointError(f"the saved chunks of {name} do not add up to {list(shape)}")
        tensors[name] = lazy.tiled(shape, tiles[layer])
    return tensors


def _chunk_reader(
    place: Place, shape: tuple[int, ...], dtype: torch.dtype
) -> Callable[[Index], Tensor]:
    """A chunk is a whole `torch.save` file, whose header is parsed when it is first needed."""

    @functools.cache
    def chunk() -> Lazy:
        saved = read_torch(*place)
        fits = isinstance(saved, Lazy) and saved.shape in (shape, (1, *shape))
        if not fits or saved.dtype != dtype:
            raise damaged(place[0], f"the chunk at byte {place[1]} is not what .metadata lists")
        return saved

    def read(index: Index) -> Tensor:
        return chunk()[index] if chunk().shape == shape else chunk()[(slice(0, 1), *index)][0]

    return read
