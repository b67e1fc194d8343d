"""PEFT LoRA adapters, merged in fp32 as the weights are read."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.families import get_family
from gpt3dist.checkpoint.files import listed, read_json
from gpt3dist.checkpoint.hf import full_name, read_weight_file
from gpt3dist.checkpoint.hub_files import ADAPTER_CONFIG, ADAPTER_FILES
from gpt3dist.checkpoint.lazy import FLOAT32, Index, Lazy, Stored
from gpt3dist.checkpoint.naming import Naming, checked
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.target import in_hf_order, nearest_families
from gpt3dist.checkpoint.vocabulary import grown
from gpt3dist.errors import CheckpointError, unsupported
from gpt3dist.ops.weight import Weight

# Each field of peft's LoraConfig is in one of these three sets.
HONOURED = {
    *("peft_type", "task_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "modules_to_save", "init_lora_weights"),
    *("trainable_token_indices", "ensure_weight_tying"),
}
HARMLESS = {
    # Which modules were adapted, and how: the names and shapes of the saved tensors say it too.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "fan_in_fan_out"),
    # Training only. An initialization's own settings count through init_lora_weights.
    *("lora_dropout", "velora_config", "megatron_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    *("inference_mode", "runtime_config"),
}
# When set, the adapter is more than an update that is added to each weight.
REFUSED = {
    *("layer_replication", "target_parameters", "alora_invocation_tokens", "use_qalora"),
    *("use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
}
# The others (PiSSA, OLoRA, CorDA, LoftQ, ...) rewrite the base weights, and do not record how.
_KEEPS_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")

# What a saved tensor is, by the end of its name.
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
_BLOCK = 32  # output rows merged at a time; in fp64 they stay in the L2 cache
_SERIAL_MATMUL = 1 << 18  # multiply-adds up to which OpenBLAS keeps a matmul on one thread

Parts = dict[str, Stored]  # one module's tensors by role


def describe_lora(folder: Path) -> dict[str, Any]:
    """The adapter's settings. It refuses those that are not a plain merge."""
    if not (folder / ADAPTER_CONFIG).is_file():
        raise CheckpointError(f"{folder} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
    settings = read_json(folder / ADAPTER_CONFIG)
    if settings.get("peft_type", "LORA") != "LORA":
        raise unsupported("peft_type", settings["peft_type"])
    if settings.get("task_type") not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
        raise unsupported("task_type", settings["task_type"])
    for name in sorted(filter(settings.get, REFUSED)):
        raise unsupported(name, settings[name])
    if str(settings.get("init_lora_weights")).lower() not in _KEEPS_BASE:
        raise unsupported("init_lora_weights", settings["init_lora_weights"])
    return settings


def merge_lora(base: Checkpoint, folder: Path) -> Checkpoint:
    settings = describe_lora(folder)
    if any(isinstance(tensor, Weight) for tensor in base.tensors.values()):
        raise CheckpointError("an adapter needs the float model; quantize after merging it")
    base = in_hf_order(base)
    naming, modules = _read_modules(folder, base)
    words, head = naming.modules["word_embeddings"], naming.modules["head"]
    base = grown(base, _vocabulary(modules, words, head, settings))
    tensors = {name: t for name, t in base.tensors.items() if not isinstance(t, Weight)}
    config, changed, types = base.config, set(), {name: t.dtype for name, t in tensors.items()}
    if config.tied_head:
        # A saved base weight is the shared one, but PEFT adapts or copies each end by itself.
        for module in filter(modules.__contains__, (words, head)):
            if "weight" in modules[module] and not _is_copied(module, settings):
                table = modules[module].pop("weight")
                tensors[_WORDS] = _replacement(f"{module}.weight", table, tensors[_WORDS], folder)
                changed.add(_WORDS)
        # Trained tokens stay tied, unless the head has its own.
        if "tokens" in modules.get(words, ()) and "tokens" not in modules.get(head, ()):
            rows, ids = modules[words].pop("tokens"), _trained_tokens(words, settings)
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
            ids = _trained_tokens(module, settings)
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
    types |= base.computed
    types.setdefault("head.weight", types[_WORDS])  # a head that was tied
    return dataclasses.replace(
        base,
        saved_layout=f"{base.saved_layout}, with the adapter {folder.name}",
        adapted=True,
        config=config,
        tensors=naming.unpack(config, stored, folder),
        computed={name: types[name] for name in (*base.computed, *changed)},
    )


def _read_modules(folder: Path, base: Checkpoint) -> tuple[Naming, dict[str, Parts]]:
    """The naming that the adapter uses, and its tensors by stored module.

    A base that is not from Hugging Face has no family, so the adapter's own names choose one.
    """
    file = next((folder / name for name in ADAPTER_FILES if (folder / name).exists()), None)
    if file is None:
        raise CheckpointError(f"{folder} has no {' or '.join(ADAPTER_FILES)}")
    if not (saved := read_weight_file(file)):
        raise CheckpointError(f"{file} holds no tensors")
    kinds = [base.family] if base.family else [s["model_type"] for s in nearest_families(base)]
    misses = []
    for naming in (naming for kind in kinds for naming in get_family(kind).namings):
        naming = dataclasses.replace(naming, stacks={})  # experts are merged one by one
        try:
            names = naming.entries(dataclasses.replace(base.config, tied_head=False))
        except KeyError:  # the family lacks one of the model's modules
            continue
        modules: dict[str, Parts] = {}
        unmatched = []
        for key, tensor in saved.items():
            match = _KEY.fullmatch(key)
            module, role = (full_name(match[1], naming), _ROLES[match[2]]) if match else ("", "")
            if f"{module}.{'bias' if 'bias' in role else 'weight'}" in names:
                modules.setdefault(module, {})[role] = tensor
            else:
                unmatched.append(key)
        if not unmatched:
            return naming, modules
        misses.append(unmatched)
    unmatched = min(misses, key=len, default=list(saved))
    raise CheckpointError(
        f"{len(unmatched)} tensors of {file} match nothing in the model: "
        f"{listed(unmatched)}; check that the adapter was trained on it"
    )


def _vocabulary(modules: dict[str, Parts], words: str, head: str, settings: dict[str, Any]) -> int:
    """Rows of the embedding that the adapter was trained with, or 0 if it does not show."""
    places = ((words, "weight", 0), (words, "A", -1), (head, "weight", 0), (head, "B", 0))
    sizes = [modules[m][role].shape[dim] for m, role, dim in places if role in modules.get(m, ())]
    for module in (words, head):
        if "tokens" in modules.get(module, ()):
            sizes.append(max(_trained_tokens(module, settings)) + 1)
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
    rank, scale = _rank_and_scale(module, settings)
    if parts["A"].shape[0] != rank:
        raise CheckpointError(
            f"{module} in {folder} has rank {parts['A'].shape[0]}, but {ADAPTER_CONFIG} says {rank}"
        )
    return scale


def _merged(module: str, weight: Stored, parts: Parts, scale: float, folder: Path) -> Lazy:
    """`weight` + scale * B @ A as fp32, where `weight` is [out, in].

    The matmul is in fp64 and in tiles that only the shapes decide, each too small for BLAS to
    split over threads. So the bits depend neither on the slice that is read nor on thread counts.
    """
    (outputs, inputs), rank = weight.shape, parts["A"].shape[0]
    shapes = {"A": (rank, inputs), "B": (outputs, rank)}
    for role in parts.keys() & _LOW_RANK:
        checked(f"LoRA {role} of {module}", parts[role], shapes.get(role, (outputs,)), folder)

    count = -(-inputs // max(_SERIAL_MATMUL // (_BLOCK * rank), 1))  # of tiles in a block
    width = -(-inputs // count)
    padding = -inputs % width

    def read(index: Index) -> np.ndarray:
        rows, columns = index
        first = rows.start - rows.start % _BLOCK
        span = slice(first, min(rows.stop + -rows.stop % _BLOCK, outputs))
        base, up = weight[span,], np.ascontiguousarray(parts["B"][span,], np.float64)
        down = np.pad(lazy.whole(parts["A"]).astype(np.float64), ((0, 0), (0, padding)))
        tiles = down.reshape(rank, -1, width).swapaxes(0, 1).copy()  # [tiles, rank, width]
        lengths = parts["magnitude"][span,].astype(np.float64) if "magnitude" in parts else None
        kept = columns if lengths is None else slice(0, inputs)  # DoRA needs whole rows
        result = lazy.temporary((len(base), columns.stop - columns.start), FLOAT32)

        def merge(block: slice) -> None:
            update = np.empty((len(up[block]), len(tiles), width))
            np.matmul(up[block], tiles, out=update.swapaxes(0, 1))
            merged = update.reshape(len(update), -1)[:, kept]
            merged *= scale
            merged += base[block, kept].astype(FLOAT32)
            if lengths is not None:
                norms = np.sqrt(np.einsum("ij,ij->i", merged, merged))
                merged = merged[:, columns] * (lengths[block] / norms)[:, None]
            result[block] = merged

        lazy.in_blocks(merge, len(base), inputs, _BLOCK)
        return result[rows.start - first : rows.stop - first]

    return Lazy((outputs, inputs), FLOAT32, read)


def _with_bias(bias: Stored, parts: Parts, scale: float) -> Lazy:
    def read(index: Index) -> np.ndarray:
        old, update = (tensor[index].astype(np.float64) for tensor in (bias, parts["B bias"]))
        return (old + scale * update).astype(FLOAT32)

    return Lazy(tuple(bias.shape), FLOAT32, read)


def _rank_and_scale(module: str, settings: dict[str, Any]) -> tuple[int, float]:
    def setting(name: str, patterns: str) -> Any:
        value = settings.get(name, 8)  # peft's default for both
        for pattern, special in (settings.get(patterns) or {}).items():
            try:
                matches = re.fullmatch(rf"(.*\.)?({pattern})", module)
            except re.error as error:
                raise ValueError(f"{patterns} has the invalid key {pattern!r}: {error}") from error
            if matches:
                name, value = patterns, special
                break
        if type(value) not in (int, float) or not math.isfinite(value):
            raise ValueError(f"{name} must give a finite number, not {value!r}")
        return value

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    if rank < 1:
        raise ValueError(f"r must be positive, not {rank!r}")
    return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _is_copied(module: str, settings: dict[str, Any]) -> bool:
    """Whether peft trained a copy of the module."""
    return any(module.endswith(name) for name in settings.get("modules_to_save") or ())


def _trained_tokens(module: str, settings: dict[str, Any]) -> list[int]:
    """The rows of an embedding or a head that the adapter replaces."""
    ids = settings.get("trainable_token_indices") or []
    if isinstance(ids, dict):
        ids = next((rows for name, rows in ids.items() if module.endswith(name)), [])
    if not ids or any(type(token) is not int or token < 0 for token in ids):
        raise ValueError(f"trainable_token_indices must list the ids that were trained in {module}")
    return ids
