"""Reading Megatron-LM and Megatron-DeepSpeed folders."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpt3dist.checkpoint.deepspeed import rank_file, read_deepspeed_rank
from gpt3dist.checkpoint.files import read_json
from gpt3dist.checkpoint.generation_settings import generation_fields
from gpt3dist.checkpoint.megatron_args import Args, args_from_core, check_supported
from gpt3dist.checkpoint.megatron_state import State, chain_stages, from_megatron_state, is_legacy
from gpt3dist.checkpoint.pickles import attributes
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.torch_dist import read_torch_dist
from gpt3dist.checkpoint.torch_file import read_torch, tensors_in
from gpt3dist.errors import CheckpointError
from gpt3dist.text import Tokenizer, has_tokenizer, load_tokenizer

TRACKER = "latest_checkpointed_iteration.txt"
RANK_FILE = "model_optim_rng.pt"
_STEP_FILES = ("mp_rank_*", ".metadata", "*.distcp", "common.pt", "layer_*-model_states.pt")
# For these the same vocabulary file gives different ids, so a supplied one is read likewise.
_SPECIAL_READERS = ("SentencePiece", "GPTSentencePiece", "Llama", "BertWordPiece")


def is_megatron(folder: Path) -> bool:
    return (folder / TRACKER).exists() or any(map(_is_step, (folder, *folder.iterdir())))


def _is_step(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _STEP_FILES)


def read_megatron(folder: Path) -> Checkpoint:
    """`folder` is the one that training saved to, or one iteration in it."""
    step = _latest_step(folder)
    in_run = step == folder and step.name.startswith(("iter_", "release", "global_step"))
    root, name = step.parent if in_run else folder, "megatron"
    ranks: list[State]
    if any(step.glob("*model_states.pt")):
        saved, name = read_torch(rank_file(step, 0)), "megatron-deepspeed"
        args = _args(saved, step, root)
        ranks = [read_deepspeed_rank(step, rank) for rank in range(_degree(args))]
        layout = f"tp {len(ranks)}"
    elif folders := sorted(step.glob("mp_rank_*")):
        saved, args, ranks, layout = _read_ranks(step, root, folders[0])
    else:
        saved, state = read_torch_dist(step)
        args, ranks = _args(saved, step, root), [state]
        layout = f"torch_dist, saved at tp {_degree(args)}"
    config, tensors = from_megatron_state(args, ranks, step, saved.get("checkpoint_version", 0))
    kind, size = str(args.get("tokenizer_type")), args.get("vocab_size") or 0
    # NullTokenizer's end id was an extra one until the releases that dropped common.pt.
    newer = (step / ".metadata").exists() and not (step / "common.pt").exists()
    if kind == "NullTokenizer" and size and not newer:
        size += 1
    size = min(size, config.vocab_size)
    generation = read_json(root / "generation_config.json", optional=True)
    return Checkpoint(
        format=name,
        saved_layout=f"{step.name}, {'legacy' if is_legacy(ranks[0]) else 'core'} names, {layout}",
        config=config,
        tensors=tensors,
        tokenizer=_tokenizer(args, step, root, size),
        tokenizer_kind=kind if kind.startswith(_SPECIAL_READERS) else None,
        padded_from=size,
        **generation_fields(generation, config.vocab_size),
    )


def _latest_step(folder: Path) -> Path:
    if _is_step(folder):
        return folder
    for tracker in (folder / TRACKER, folder / "latest"):
        if tracker.is_file():
            tag = tracker.read_text(encoding="utf-8-sig").strip()
            # Megatron-DeepSpeed writes both trackers, and calls the folder global_stepN.
            names = [f"iter_{int(tag):07d}", f"global_step{tag}"] if tag.isdigit() else [tag]
            if found := [folder / name for name in names if name and (folder / name).is_dir()]:
                return found[0]
            raise CheckpointError(f"{tracker} names {names[0]!r}, which is not in {folder}")
    steps = list(filter(_is_step, folder.iterdir()))
    if len(steps) != 1:
        raise CheckpointError(f"{folder} has no {TRACKER}; give one of its iteration folders")
    return steps[0]


def _degree(args: Args) -> int:
    return args.get("tensor_model_parallel_size") or args.get("model_parallel_size") or 1


def _args(saved: dict[str, Any], step: Path, root: Path) -> Args:
    if saved.get("args") is not None:
        return attributes(saved["args"])
    if (run_config := step / "run_config.yaml").is_file():
        return _bridge_args(run_config)
    for folder in (step, root):
        if (folder / "args.json").is_file():
            return read_json(folder / "args.json")
    raise CheckpointError(
        f"{step} records no training arguments; write them to {root / 'args.json'}, with at "
        "least num_layers, hidden_size, num_attention_heads and max_position_embeddings"
    )


def _bridge_args(path: Path) -> Args:
    import yaml

    try:
        run = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise CheckpointError(f"{path} is not plain YAML: {error}") from error
    model, tokenizer = run["model"], run.get("tokenizer") or {}
    for family in ("gemma", "olmo", "glm"):  # their providers change the layers in code
        if family in str(model.get("_target_")).lower():
            raise CheckpointError(f"{path} describes {model['_target_']}, which is not supported")
    activation = model["activation_func"]["_target_"].rpartition(".")[2]
    given = {name: value for name, value in model.items() if value is not None}
    return args_from_core(tokenizer | given, activation)


def _read_ranks(
    step: Path, root: Path, first: Path
) -> tuple[dict[str, Any], Args, list[State], str]:
    read = functools.cache(read_torch)
    saved = read(first / RANK_FILE)
    args = _args(saved, step, root)
    check_supported(args)  # before naming files: those of experts have one more suffix
    tp, pp = _degree(args), args.get("pipeline_model_parallel_size") or 1
    chunks = list(itertools.takewhile(saved.__contains__, map("model{}".format, itertools.count())))

    def stage_file(rank: int, stage: int) -> Path:
        return step / (f"mp_rank_{rank:02d}" + f"_{stage:03d}" * (pp > 1)) / RANK_FILE

    ranks: list[State] = [
        chain_stages(
            tensors_in(read(stage_file(rank, stage))[chunk])
            for chunk in chunks or ["model"]
            for stage in range(pp)
        )
        for rank in range(tp)
    ]
    virtual = f" with {len(chunks)} virtual stages each" if chunks else ""
    return saved, args, ranks, f"tp {tp}, pp {pp}{virtual}"


def _tokenizer(args: Args, step: Path, root: Path, size: int) -> Callable[[], Tokenizer] | None:
    """Files beside the checkpoint, or else those that training used, if they are here."""
    kind = args.get("tokenizer_type")
    for folder in (step, step / "tokenizer", root):
        if has_tokenizer(folder):
            known = str(kind).startswith((*_SPECIAL_READERS, "GPT2BPE"))
            return functools.partial(load_tokenizer, folder, kind if known else None)
    if kind == "NullTokenizer" and size:
        return functools.partial(load_tokenizer, None, kind, vocab_size=size - 1)
    for name in ("tokenizer_model", "vocab_file"):
        path = root / str(args.get(name))
        if args.get(name) and os.access(path, os.R_OK) and (path.is_file() or has_tokenizer(path)):
            merges = root / args["merge_file"] if kind == "GPT2BPETokenizer" else None
            return functools.partial(load_tokenizer, path, kind, merges=merges)
    return None
