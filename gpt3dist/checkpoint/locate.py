"""From what the user typed to a local path. Nothing here imports torch."""

import fnmatch
import json
import os
import re
from collections.abc import Collection
from pathlib import Path

from gpt3dist.arguments import StrPath
from gpt3dist.checkpoint.shapes import PRESET_PREFIX, PRESETS
from gpt3dist.errors import CheckpointError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "configuration.json",
    "params.json",
    "latest",
    "latest_checkpointed_iteration.txt",
)
# Repositories often hold one model several times over. The first group that matches is fetched.
_WEIGHTS = (
    ("model.safetensors",),
    ("model.safetensors.index.json", "model*-of-*.safetensors"),
    ("pytorch_model.bin",),
    ("pytorch_model.bin.index.json", "pytorch_model*-of-*.bin"),
    ("adapter_model.safetensors",),
    ("adapter_model.bin",),
    ("consolidated.*.pth",),
    ("*_model_states.pt", "*-model_states.pt"),
    ("*model_optim_rng.pt",),
    ("*.distcp", "*.metadata", "*metadata.json", "*common.pt", "*run_config.yaml"),
)


def resolve(model: StrPath) -> str:
    """A `random:PRESET` unchanged, or the absolute path of a model or adapter.

    A Hugging Face name is downloaded unless the cache already holds it.
    """
    if isinstance(model, str) and model.startswith(PRESET_PREFIX):
        if model.removeprefix(PRESET_PREFIX) not in PRESETS:
            raise CheckpointError(f"there is no preset {model}; choose from {', '.join(PRESETS)}")
        return model
    return _locate(model, weights=True)


def resolve_tokenizer(tokenizer: StrPath) -> str:
    """Like `resolve`, but it downloads no weights."""
    return _locate(tokenizer, weights=False)


def _locate(given: StrPath, weights: bool) -> str:
    name = os.fspath(given)
    if not name:
        raise CheckpointError("the name is empty; give a folder or a Hugging Face name")
    path = Path(name).expanduser()
    if path.exists():
        return os.path.abspath(path)
    if not isinstance(given, str) or not _HUB_NAME.fullmatch(name):
        raise CheckpointError(f"{name} does not exist")
    if name in PRESETS:
        raise CheckpointError(f"{name} does not exist; the preset is {PRESET_PREFIX}{name}")
    cached = _cached_snapshot(name)
    enough = (*_VOCABULARIES, "adapter_config.json") if weights else _VOCABULARIES
    tokenized = cached and any((cached / file).exists() for file in enough)
    if cached and tokenized and (not weights or _has_weights(cached)):
        return str(cached)
    try:
        return _download(name, weights)
    except CheckpointError:
        # Offline, the cache cannot prove itself complete; opening it will name what it lacks.
        if cached and weights and _weight_files([file.name for file in cached.rglob("*")]):
            return str(cached)
        raise


def _cached_snapshot(name: str) -> Path | None:
    from huggingface_hub.constants import HF_HUB_CACHE  # the client itself is slow to import

    repository = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    head = repository / "refs" / "main"
    return repository / "snapshots" / head.read_text().strip() if head.is_file() else None


def _has_weights(snapshot: Path) -> bool:
    if not any((snapshot / file).exists() for file in _SETTINGS):
        return False
    for first, *shards in _WEIGHTS:
        if (snapshot / first).is_file():
            names = json.loads((snapshot / first).read_bytes())["weight_map"] if shards else {}
            return all((snapshot / file).is_file() for file in set(names.values()))
    return False


def _matching(files: Collection[str], patterns: Collection[str]) -> list[str]:
    return [file for pattern in patterns for file in fnmatch.filter(files, pattern)]


def _weight_files(files: Collection[str]) -> list[str]:
    return next(filter(None, (_matching(files, kind) for kind in _WEIGHTS)), [])


def _download(name: str, weights: bool) -> str:
    from huggingface_hub import errors, list_repo_files, snapshot_download

    try:
        files = list_repo_files(name)
        # Small files first, so that a snapshot with all its weights is a complete one.
        batches = [_matching(files, (*_SETTINGS, *TOKENIZER_FILES))]
        if weights:
            batches.append(_weight_files(files))
        if all(batches):
            return [str(snapshot_download(name, allow_patterns=batch)) for batch in batches][-1]
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated: accept its terms on Hugging Face and run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{name} is neither a local path nor a Hugging Face model; check the spelling, "
            "or run `hf auth login` if it is private"
        ) from error
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CheckpointError(
            f"{name} is not a local path, and downloading it from Hugging Face failed "
            f"({reason}); check the spelling and the network"
        ) from error
    raise CheckpointError(f"{name} on Hugging Face holds no files in a supported format")
