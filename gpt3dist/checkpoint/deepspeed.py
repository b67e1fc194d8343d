"""Megatron-DeepSpeed folders."""

import re
from pathlib import Path

from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.megatron_settings import Args
from gpt3dist.checkpoint.megatron_state import LEGACY_HEAD_COPY
from gpt3dist.checkpoint.torch_file import read_torch, tensors_in
from gpt3dist.errors import CheckpointError

_LAYER_FILE = re.compile(r"layer_(\d+)-model_\d+-model_states\.pt")


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"mp_rank_{rank:02d}_model_states.pt"


def stacks_qkv(args: Args) -> bool:
    """Whether each rank's QKV rows are all Q, all K, all V, despite checkpoint version 3.0.

    The commit that changed the order, in December 2024, also added this flag.
    """
    if "ds_sequence_parallel_fpdt" not in args:
        return False
    since = "Megatron-DeepSpeed from December 2024 on"
    if args.get("use_rotary_position_embeddings"):
        raise CheckpointError(
            f"the checkpoint sets use_rotary_position_embeddings, and {since} takes cosines and "
            "sines for RoPE's angles; a model trained that way is not supported"
        )
    if args.get("num_key_value_heads") not in (None, args.get("num_attention_heads")):
        raise CheckpointError(
            f"the checkpoint sets num_key_value_heads={args['num_key_value_heads']}, and {since} "
            "cuts Q, K and V into equal thirds; a model trained that way is not supported"
        )
    return True


def plain_norms(args: Args, folder: Path) -> tuple[str, ...]:
    """Endings of the names of norms that Megatron-DeepSpeed builds without `apply_layernorm_1p`."""
    if "zero_stage" in args or any(folder.glob("*model_states.pt")):
        on_cuda = args.get("distributed_backend") not in ("ccl", "hccl")
        if str(args.get("normalization")).lower() == "rmsnorm" or not on_cuda:
            return ("norm.weight",)
    return ("final_norm.weight",) if _pipeline_modules(folder) else ()


def _pipeline_modules(folder: Path) -> list[str]:
    """The pipeline engine saves each module in a file of its own. These are their numbers."""
    matches = (_LAYER_FILE.fullmatch(file.name) for file in folder.iterdir())
    return sorted({match[1] for match in matches if match}, key=int)


def read_deepspeed_rank(folder: Path, rank: int) -> dict[str, Stored]:
    """One tensor-parallel rank's state, under Megatron's legacy names."""
    modules = _pipeline_modules(folder)
    if not modules:  # trained without the pipeline engine
        return tensors_in(read_torch(rank_file(folder, rank))["module"] or {})
    state: dict[str, Stored] = {}
    first_block = None
    for module in modules:
        file = folder / f"layer_{module}-model_{rank:02d}-model_states.pt"
        tensors = tensors_in(read_torch(file))
        if "word_embeddings.weight" in tensors and state:  # tied, it comes again as the head
            state[LEGACY_HEAD_COPY] = tensors["word_embeddings.weight"]
            continue
        if "word_embeddings.weight" in tensors:
            prefix = "embedding."
        elif "lm_head.weight" in tensors:
            prefix = ""
            tensors = {k.replace("lm_head", "output_layer"): tensors[k] for k in tensors}
        elif "weight" in tensors:
            prefix = "encoder.final_layernorm."
        elif any("." in name and not name.startswith("final_") for name in tensors):
            # Blocks are adjacent modules, so a lost file is reported as the right layer.
            first_block = int(module) if first_block is None else first_block
            prefix = f"encoder.layers.{int(module) - first_block}."
        else:
            prefix = "encoder."
        for name, tensor in tensors.items():
            state.setdefault(f"language_model.{prefix}{name}", tensor)
    return state
