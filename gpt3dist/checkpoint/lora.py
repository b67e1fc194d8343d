"""PEFT LoRA adapters, merged as the weights are read."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.files import listed, read_json
from gpt3dist.checkpoint.hf import full_name, read_weight_file
from gpt3dist.checkpoint.hf_config import FAMILIES
from gpt3dist.checkpoint.lazy import Index, Lazy, Stored
from gpt3dist.checkpoint.naming import Naming, checked
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.target import deinterleaved
from gpt3dist.checkpoint.vocabulary import grown
from gpt3dist.errors import CheckpointError, unsupported

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_NOT_A_MERGE = (
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# These initialisations also rewrite the base weights, and the adapter does not record how.
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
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
    "weight": "weight",
    "bias": "bias",
}
_KEY = re.compile(rf"(?:base_model\.model\.)?(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
_WORDS = "word_embeddings.weight"
_BLOCK = 128  # output rows merged at a time

Parts = dict[str, Stored]  # one module's tensors by role


def merge_lora(base: Checkpoint, folder: Path) -> Checkpoint:
    settings = _read_settings(folder)
    if any(tensor.dtype == torch.int8 for tensor in base.tensors.values()):
        raise CheckpointError("an adapter needs the float model; quantize after merging it")
    naming = FAMILIES[base.family or ("llama" if base.config.rope else "gpt2")].naming
    words, head = naming.modules["word_embeddings"], naming.modules["head"]
    modules = _read_modules(folder, naming, base)
    base = grown(deinterleaved(base), _vocabulary(modules.get(words), modules.get(head)))
    config, tensors = base.config, dict(base.tensors)
    if config.tied_head:
        # A saved base weight is the shared one, but PEFT adapts or copies each end by itself.
        for module in filter(modules.__contains__, (words, head)):
            if "weight" in modules[module] and not _is_copy(module, settings):
                table = modules[module].pop("weight")
                tensors[_WORDS] = _replacement(f"{module}.weight", table, tensors[_WORDS], folder)
        if modules.get(words) or modules.get(head):
            tensors["head.weight"] = tensors[_WORDS]
            config = dataclasses.replace(config, tied_head=False)

    entries, stored = naming.entries(config), naming.pack(config, tensors)
    for module, parts in modules.items():
        for kind in parts.keys() & {"weight", "bias"}:
            name = f"{module}.{kind}"
            stored[name] = _replacement(name, parts[kind], stored[name], folder)
        if parts.keys() - {"weight", "bias"}:
            name, scale = f"{module}.weight", _scale(module, parts, settings, folder)
            flip = (
                entries[name].transposed or entries[name].axes[0] == "positions" or module == words
            )
            weight = lazy.transposed(stored[name]) if flip else stored[name]
            weight = _merged(module, weight, parts, scale, folder)
            stored[name] = lazy.transposed(weight) if flip else weight
            if "B bias" in parts:
                stored[f"{module}.bias"] = _with_bias(stored[f"{module}.bias"], parts, scale)
    return dataclasses.replace(
        base,
        saved_layout=f"{base.saved_layout}, with the adapter {folder.name}",
        adapted=True,
        config=config,
        tensors=naming.unpack(config, stored, folder),
    )


def _read_settings(folder: Path) -> dict[str, Any]:
    if not (folder / ADAPTER_CONFIG).is_file():
        raise CheckpointError(f"{folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    settings = read_json(folder / ADAPTER_CONFIG)
    if settings.get("peft_type", "LORA") != "LORA":
        raise unsupported("peft_type", settings["peft_type"])
    for name in filter(settings.get, _NOT_A_MERGE):
        raise unsupported(name, settings[name])
    if str(settings.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        raise unsupported("init_lora_weights", settings["init_lora_weights"])
    return settings


def _read_modules(folder: Path, naming: Naming, base: Checkpoint) -> dict[str, Parts]:
    file = next((folder / name for name in _WEIGHT_FILES if (folder / name).exists()), None)
    if file is None:
        raise CheckpointError(f"{folder} has no {' or '.join(_WEIGHT_FILES)}")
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


def _vocabulary(words: Parts | None, head: Parts | None) -> int:
    """Rows of the embedding that the adapter was trained with, or 0 if it does not show."""
    places = ((words, "weight", 0), (words, "A", -1), (head, "weight", 0), (head, "B", 0))
    sizes = [parts[role].shape[dim] for parts, role, dim in places if parts and role in parts]
    return max(sizes, default=0)


def _replacement(name: str, new: Stored, old: Stored, folder: Path) -> Stored:
    return lazy.cast(checked(name, new, tuple(old.shape), folder), old.dtype)


def _is_copy(module: str, settings: Mapping[str, Any]) -> bool:
    """Whether PEFT trained a copy of the module."""
    return any(module.endswith(name) for name in settings.get("modules_to_save") or ())


def _scale(module: str, parts: Parts, settings: Mapping[str, Any], folder: Path) -> float:
    def setting(name: str, patterns: str) -> float:
        for pattern, value in (settings.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return settings.get(name, 8)  # PEFT's default for both

    needed = {"A": "lora_A", "B": "lora_B"}
    needed |= {"magnitude": "lora_magnitude_vector"} if settings.get("use_dora") else {}
    for role in needed.keys() - parts.keys():
        raise CheckpointError(f"{folder} lacks {module}.{needed[role]}")
    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    if parts["A"].shape[0] != rank:
        raise CheckpointError(
            f"{module} in {folder} has rank {parts['A'].shape[0]}, but {ADAPTER_CONFIG} says {rank}"
        )
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _merged(module: str, weight: Stored, parts: Parts, scale: float, folder: Path) -> Lazy:
    """`weight` is [out, in]. Fixed blocks of whole rows in fp64 keep slicing out of the bits."""
    (outputs, inputs), rank = weight.shape, parts["A"].shape[0]
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    for role in parts.keys() - {"weight", "bias"}:
        checked(f"LoRA {role} of {module}", parts[role], shapes.get(role, (outputs,)), folder)

    def read(index: Index) -> Tensor:
        rows, columns = index
        first = rows.start - rows.start % _BLOCK
        span = slice(first, min(rows.stop + -rows.stop % _BLOCK, outputs))
        base, up = weight[span, slice(None)], parts["B"][span, slice(None)].double()
        down = lazy.whole(parts["A"]).double()
        result = torch.empty(len(base), columns.stop - columns.start, dtype=weight.dtype)
        lengths = parts["magnitude"][span,].double() if "magnitude" in parts else None
        for block in (slice(start, start + _BLOCK) for start in range(0, len(base), _BLOCK)):
            merged = torch.addmm(base[block].double(), up[block], down, alpha=scale)
            if lengths is not None:  # DoRA
                merged *= (lengths[block] / merged.norm(dim=1))[:, None]
            result[block] = merged[:, columns]
        return result[rows.start - first : rows.stop - first]

    return Lazy((outputs, inputs), weight.dtype, read)


def _with_bias(bias: Stored, parts: Parts, scale: float) -> Lazy:
    def read(index: Index) -> Tensor:
        return (bias[index].double() + scale * parts["B bias"][index].double()).to(bias.dtype)

    return Lazy(tuple(bias.shape), bias.dtype, read)
