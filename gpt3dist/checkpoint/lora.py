"""PEFT LoRA adapters, merged in fp32 as the weights are read."""

import dataclasses
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.files import listed
from gpt3dist.checkpoint.hf import full_name, read_weight_file
from gpt3dist.checkpoint.hf_config import FAMILIES
from gpt3dist.checkpoint.hf_files import ADAPTER_FILES
from gpt3dist.checkpoint.lazy import Index, Lazy, Stored
from gpt3dist.checkpoint.lora_config import (
    ADAPTER_CONFIG,
    is_copied,
    rank_and_scale,
    read_adapter_config,
    trained_tokens,
)
from gpt3dist.checkpoint.naming import Naming, checked
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.target import deinterleaved
from gpt3dist.checkpoint.vocabulary import grown
from gpt3dist.errors import CheckpointError

_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_B.bias": "B bias",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "base_layer.weight": "weight",
    "base_layer.bias": "bias",
    "token_adapter.trainable_tokens_delta": "tokens",  # whole rows, despite the name
    "token_adapter.base_layer.weight": "weight",
    "weight": "weight",
    "bias": "bias",
}
_KEY = re.compile(rf"(?:base_model\.model\.)?(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
_LOW_RANK = {"A", "B", "B bias", "magnitude"}
_WORDS = "word_embeddings.weight"
_BLOCK = 128  # output rows merged at a time

Parts = dict[str, Stored]  # one module's tensors by role


def merge_lora(base: Checkpoint, folder: Path) -> Checkpoint:
    settings = read_adapter_config(folder)
    if any(tensor.dtype == torch.int8 for tensor in base.tensors.values()):
        raise CheckpointError("an adapter needs the float model; quantize after merging it")
    naming = FAMILIES[base.family or ("llama" if base.config.rope else "gpt2")].naming
    words, head = naming.modules["word_embeddings"], naming.modules["head"]
    modules = _read_modules(folder, naming, base)
    base = grown(deinterleaved(base), _vocabulary(modules, words, head, settings))
    config, tensors, changed = base.config, dict(base.tensors), set()
    if config.tied_head:
        # A saved base weight is the shared one, but PEFT adapts or copies each end by itself.
        for module in filter(modules.__contains__, (words, head)):
            if "weight" in modules[module] and not is_copied(module, settings):
                table = modules[module].pop("weight")
                tensors[_WORDS] = _replacement(f"{module}.weight", table, tensors[_WORDS], folder)
                changed.add(_WORDS)
        # Trained tokens stay tied, unless the head has its own.
        if "tokens" in modules.get(words, ()) and "tokens" not in modules.get(head, ()):
            rows, ids = modules[words].pop("tokens"), trained_tokens(words, settings)
            tensors[_WORDS] = _with_tokens(words, tensors[_WORDS], ids, rows, folder)
            changed.add(_WORDS)
        if modules.get(words) or modules.get(head):
            tensors["head.weight"] = tensors[_WORDS]
            config = dataclasses.replace(config, tied_head=False)
            changed |= {"head.weight"} if _WORDS in changed or _WORDS in base.computed else set()

    entries, stored = naming.entries(config), naming.pack(config, tensors)
    before = dict(stored)
    for module, parts in modules.items():
        for kind in parts.keys() & {"weight", "bias"}:
            name = f"{module}.{kind}"
            stored[name] = _replacement(name, parts[kind], stored[name], folder)
        name = f"{module}.weight"
        if "tokens" in parts:
            ids = trained_tokens(module, settings)
            stored[name] = _with_tokens(module, stored[name], ids, parts["tokens"], folder)
        if parts.keys() & _LOW_RANK:
            scale = _scale(module, parts, settings, folder)
            flip = (
                entries[name].transposed or entries[name].axes[0] == "positions" or module == words
            )
            weight = lazy.transposed(stored[name]) if flip else stored[name]
            weight = _merged(module, weight, parts, scale, folder)
            stored[name] = lazy.transposed(weight) if flip else weight
            if "B bias" in parts:
                stored[f"{module}.bias"] = _with_bias(stored[f"{module}.bias"], parts, scale)
    for name in stored:
        changed |= entries[name].parts.keys() if stored[name] is not before[name] else set()

    def stored_type(name: str) -> torch.dtype:
        name = name if name in base.tensors else _WORDS  # a head that was tied
        return base.computed.get(name, base.tensors[name].dtype)

    return dataclasses.replace(
        base,
        saved_layout=f"{base.saved_layout}, with the adapter {folder.name}",
        adapted=True,
        config=config,
        tensors=naming.unpack(config, stored, folder),
        computed={name: stored_type(name) for name in (*base.computed, *changed)},
    )


def _read_modules(folder: Path, naming: Naming, base: Checkpoint) -> dict[str, Parts]:
    file = next((folder / name for name in ADAPTER_FILES if (folder / name).exists()), None)
    if file is None:
        raise CheckpointError(f"{folder} has no {' or '.join(ADAPTER_FILES)}")
    names = naming.entries(dataclasses.replace(base.config, tied_head=False))
    modules: dict[str, Parts] = defaultdict(dict)
    unmatched = []
    for key, tensor in read_weight_file(file).items():
        match = _KEY.fullmatch(key)
        module, role = (full_name(match[1], naming), _ROLES[match[2]]) if match else ("", "")
        if f"{module}.{'bias' if 'bias' in role else 'weight'}" in names:
            modules[module][role] = tensor
        else:
            unmatched.append(key)
    if unmatched:
        raise CheckpointError(
            f"{len(unmatched)} tensors of {file} match nothing in the model: "
            f"{listed(unmatched)}; check that the adapter was trained on it"
        )
    if not modules:
        raise CheckpointError(f"{file} holds no tensors")
    return dict(modules)


def _vocabulary(modules: dict[str, Parts], words: str, head: str, settings: dict[str, Any]) -> int:
    """Rows of the embedding that the adapter was trained with, or 0 if it does not show."""
    places = ((words, "weight", 0), (words, "A", -1), (head, "weight", 0), (head, "B", 0))
    sizes = [modules[m][role].shape[dim] for m, role, dim in places if role in modules.get(m, ())]
    for module in (words, head):
        if "tokens" in modules.get(module, ()):
            sizes.append(max(trained_tokens(module, settings)) + 1)
    return max(sizes, default=0)


def _replacement(name: str, new: Stored, old: Stored, folder: Path) -> Stored:
    """A trainer may keep a trained copy in more bits than the base model has."""
    return checked(name, new, tuple(old.shape), folder)


def _with_tokens(module: str, table: Stored, ids: list[int], rows: Stored, folder: Path) -> Lazy:
    rows = checked(f"the trained tokens of {module}", rows, (len(ids), table.shape[1]), folder)
    sources = np.arange(table.shape[0])
    sources[ids] = table.shape[0] + np.arange(len(ids))
    return lazy.take_rows(lazy.join([table, rows]), sources)


def _scale(module: str, parts: Parts, settings: dict[str, Any], folder: Path) -> float:
    needed = {"A": "lora_A", "B": "lora_B"}
    needed |= {"magnitude": "lora_magnitude_vector"} if settings.get("use_dora") else {}
    for role in needed.keys() - parts.keys():
        raise CheckpointError(f"{folder} lacks {module}.{needed[role]}")
    rank, scale = rank_and_scale(module, settings)
    if parts["A"].shape[0] != rank:
        raise CheckpointError(
            f"{module} in {folder} has rank {parts['A'].shape[0]}, but {ADAPTER_CONFIG} says {rank}"
        )
    return scale


def _merged(module: str, weight: Stored, parts: Parts, scale: float, folder: Path) -> Lazy:
    """`weight` is [out, in]. Fixed blocks of whole rows in fp64 keep slicing out of the bits."""
    (outputs, inputs), rank = weight.shape, parts["A"].shape[0]
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    for role in parts.keys() & _LOW_RANK:
        checked(f"LoRA {role} of {module}", parts[role], shapes.get(role, (outputs,)), folder)

    def read(index: Index) -> Tensor:
        rows, columns = index
        first = rows.start - rows.start % _BLOCK
        span = slice(first, min(rows.stop + -rows.stop % _BLOCK, outputs))
        base, up = weight[span, slice(None)], parts["B"][span, slice(None)].double()
        down = lazy.whole(parts["A"]).double()
        result = torch.empty(len(base), columns.stop - columns.start, dtype=torch.float32)
        lengths = parts["magnitude"][span,].double() if "magnitude" in parts else None
        for block in (slice(start, start + _BLOCK) for start in range(0, len(base), _BLOCK)):
            merged = torch.addmm(base[block].double(), up[block], down, alpha=scale)
            if lengths is not None:  # DoRA
                merged *= (lengths[block] / merged.norm(dim=1))[:, None]
            result[block] = merged[:, columns]
        return result[rows.start - first : rows.stop - first]

    return Lazy((outputs, inputs), torch.float32, read)


def _with_bias(bias: Stored, parts: Parts, scale: float) -> Lazy:
    def read(index: Index) -> Tensor:
        return (bias[index].double() + scale * parts["B bias"][index].double()).float()

    return Lazy(tuple(bias.shape), torch.float32, read)
