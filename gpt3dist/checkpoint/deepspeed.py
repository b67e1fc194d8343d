"""Megatron-DeepSpeed folders."""

import re
from pathlib import Path
from typing import Any

from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.torch_file import read_torch, tensors_in

_LAYER_FILE = re.compile(r"layer_(\d+)-model_\d+-model_states\.pt")


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"mp_rank_{rank:02d}_model_states.pt"


def read_deepspeed_rank(folder: Path, rank: int) -> dict[str, Stored]:
    """One tensor-parallel rank's state, under Megatron's legacy names."""
    matches = (_LAYER_FILE.fullmatch(file.name) for file in folder.iterdir())
    modules = sorted({match[1] for match in matches if match}, key=int)
    if not modules:  # trained without the pipeline engine
        saved: dict[str, Any] = read_torch(rank_file(folder, rank))
        return tensors_in(saved["module"] or {})
    state: dict[str, Stored] = {}
    first_block = None
    for module in modules:
        tensors = tensors_in(
            read_torch(folder / f"layer_{module}-model_{rank:02d}-model_states.pt")
        )
        if "word_embeddings.weight" in tensors:  # a tied one comes again at the end
            prefix = "embedding."
        elif "lm_head.weight" in tensors:
            prefix, tensors = (
                "",
                {key.replace("lm_head", "output_layer"): tensors[key] for key in tensors},
            )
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
