"""torch.distributed.checkpoint folders: global tensors stored as chunks in a few large files.

Megatron's `torch_dist` stacks the layers and keeps `args` apart from the tensors. Its `torch_dcp`
and `fsdp_dtensor` save the plain state dict: tensors under `model.`, and `args` as an entry.
"""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.files import HeldFile, hold, inside, read_json
from gpt3dist.checkpoint.lazy import Index, Lazy, Stored
from gpt3dist.checkpoint.pickles import InertUnpickler, attributes, numpy_dtype
from gpt3dist.checkpoint.torch_file import read_torch
from gpt3dist.errors import unsupported
from gpt3dist.model.experts_config import MOST_EXPERTS

_TRAINING_STATE = re.compile(
    r"(^|\.)(optimizer|opt_param_scheduler|rng_state|rerun_state_machine)\b|_extra_state"
)
_WRAPPERS = re.compile(r"^((model|module)\.)+")
_STACKED = re.compile(r"decoder\.layers\.(?!\d)")
_EXPERTS = re.compile(r"\.experts\.experts\.(?!\d)")
_COMMON = "common_state/shard_0_1"  # megatron-core 0.19 and later, in place of common.pt
_PLAIN_ENTRIES = ("args", "checkpoint_version")
_MOST_DIMENSIONS = 8

Shape = tuple[int, ...]
Place = tuple[HeldFile, int, int]  # file, first byte, byte count
Places = Mapping[tuple[str, Shape | None], Place]  # by key and chunk corner


def read_torch_dist(folder: Path) -> tuple[dict[str, Any], dict[str, Stored], str]:
    """What was saved beside the model, such as `args`; its tensors, unstacked; the container."""
    settings = read_json(folder / "metadata.json", optional=True)
    if (backend := settings.get("sharded_backend", "torch_dist")) != "torch_dist":
        raise unsupported("sharded_backend", backend)
    index = hold(folder / ".metadata")
    state: dict[str, Stored] = {}
    with index.parsing():
        entries, places = _read_index(index)
        for key, entry in entries.items():
            state |= _tensors(key, entry, places)
    # With `singleton_local_shards`, a gated MLP's matrix is saved as its halves, _w and _v.
    for gate in [name for name in state if name.endswith("_w") and name[:-1] + "v" in state]:
        state[gate[:-2]] = lazy.join([state.pop(gate), state.pop(gate[:-1] + "v")])

    if (_COMMON, None) in places:
        return read_torch(*places[_COMMON, None])[0], state, "torch_dist"
    if (folder / "common.pt").exists():
        return read_torch(folder / "common.pt"), state, "torch_dist"
    saved = {key: read_torch(*places[key, None]) for key in _PLAIN_ENTRIES if (key, None) in places}
    return saved, state, "torch_dist" if settings else "torch_dcp"


def _read_index(index: HeldFile) -> tuple[dict[str, Any], Places]:
    """The model's entries of `state_dict_metadata`, and where their chunks are."""
    metadata = attributes(InertUnpickler(index.read(index.size)).load())
    entries = {
        key: entry.state
        for key, entry in metadata["state_dict_metadata"].items()
        if "size" in (entry.state or ()) and not _TRAINING_STATE.search(key)
    }
    wanted = {*entries, _COMMON, *_PLAIN_ENTRIES}
    file_at = functools.cache(lambda name: hold(inside(index.path, name)))
    places = {}
    for key, at in metadata["storage_data"].items():
        if key.state["fqn"] in wanted:
            file = file_at(at.state["relative_path"])
            start, length = _sizes((at.state["offset"], at.state["length"]))
            file.require_bytes(start + length)
            places[key.state["fqn"], key.state.get("offset")] = file, start, length
    return entries, places


def _sizes(values: Sequence[Any]) -> Shape:
    if len(values) > _MOST_DIMENSIONS or not all(type(n) is int and n >= 0 for n in values):
        raise ValueError("a size or an offset is not a whole number")
    return tuple(values)


def _tensors(key: str, entry: Mapping[str, Any], places: Places) -> dict[str, Stored]:
    """The tensor of one entry of the index, or one for each layer and expert that it stacks."""
    properties = entry["properties"].state
    dtype = numpy_dtype(properties["dtype"] if isinstance(properties, dict) else properties[0])
    size = _sizes(entry["size"])
    # FSDP lists an empty chunk for each rank that holds none of a tensor.
    listed = ((_sizes(c["offsets"]), _sizes(c["sizes"])) for c in map(attributes, entry["chunks"]))
    chunks = {corner: shape for corner, shape in listed if all(shape) and (key, corner) in places}
    if not _cover_exactly(chunks, size):
        raise ValueError(f"the saved chunks of {key} do not make up {list(size)}")

    name = _WRAPPERS.sub("", key)
    lead = 1 if _STACKED.match(name) else 0  # the first dimension counts layers
    experts = 1 if _EXPERTS.search(name) else 0  # the next one counts experts
    if experts and size[lead] > MOST_EXPERTS:
        raise ValueError(f"{key} stacks {size[lead]:,} experts")
    tiles: dict[str, list[tuple[Shape, Stored]]] = defaultdict(list)
    for corner, shape in chunks.items():
        if lead and shape[0] != 1:
            raise ValueError(f"a chunk of {key} spans {shape[0]} layers")
        read = _chunk_reader(places[key, corner], shape[lead:], dtype)
        unstacked = _STACKED.sub(f"decoder.layers.{corner[0]}.", name) if lead else name
        chunk = Lazy(shape[lead:], dtype, read)
        if not experts:
            tiles[unstacked].append((corner[lead:], chunk))
        for number, tile in enumerate(lazy.unstack(chunk), corner[lead]) if experts else ():
            tiles[_EXPERTS.sub(rf"\g<0>{number}.", unstacked)].append((corner[lead + 1 :], tile))
    return {name: lazy.tiled(size[lead + experts :], tiles[name]) for name in tiles}


def _cover_exactly(chunks: Mapping[Shape, Shape], size: Shape) -> bool:
    """Whether boxes, given as corner and shape, fill a tensor with no gap and no overlap.

    Give each box's vertices alternating signs. They then cancel where boxes meet, and only an
    exact cover leaves just the vertices of the whole tensor.
    """
    vertices: Counter[Shape] = Counter()
    signs = [(-1) ** sum(far) for far in itertools.product((0, 1), repeat=len(size))]
    boxes = [*((box, 1) for box in chunks.items()), (((0,) * len(size), size), -1)]
    for (corner, shape), weight in boxes:
        if not len(corner) == len(shape) == len(size):
            return False
        ends = [(first, first + count) for first, count in zip(corner, shape, strict=True)]
        for vertex, sign in zip(itertools.product(*ends), signs, strict=True):
            vertices[vertex] += sign * weight
    return not any(vertices.values())


def _chunk_reader(place: Place, shape: Shape, dtype: np.dtype) -> Callable[[Index], np.ndarray]:
    """A chunk is a whole `torch.save` file, whose header is parsed when it is first needed."""

    @functools.cache
    def chunk() -> Lazy:
        saved = read_torch(*place)
        # It may have more or fewer leading dimensions of size 1, for the layer and the expert.
        fits = isinstance(saved, Lazy) and _trimmed(saved.shape) == _trimmed(shape)
        if not fits or saved.dtype != dtype:
            with place[0].parsing():
                raise ValueError(f"the chunk at byte {place[1]} is not what .metadata lists")
        return saved

    def read(index: Index) -> np.ndarray:
        extra = len(chunk().shape) - len(shape)
        if not extra:
            return chunk()[index]
        moved = (*[slice(0, 1)] * extra, *index[max(-extra, 0) :])
        return chunk()[moved].reshape(lazy.extent(index))

    return read


def _trimmed(shape: Shape) -> Shape:
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))
