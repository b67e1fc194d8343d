"""Writing megatron-core checkpoints, one file a rank."""

import argparse
from pathlib import Path

from gpt3dist.checkpoint.megatron import RANK_FILE, TRACKER
from gpt3dist.checkpoint.megatron_args import args_from_config, config_from_args
from gpt3dist.checkpoint.megatron_state import core_naming
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.target import Target, conformed
from gpt3dist.checkpoint.torch_file import write_torch
from gpt3dist.checkpoint.vocabulary import resized

_VOCABULARY_UNIT = 128  # Megatron's default


def to_megatron(checkpoint: Checkpoint, tp: int) -> Target:
    args, size = args_from_config(checkpoint.config), checkpoint.config.vocab_size
    checkpoint = conformed(checkpoint, config_from_args(args, size), "megatron-core")
    padded = -(-size // (_VOCABULARY_UNIT * tp)) * _VOCABULARY_UNIT * tp
    args |= {
        "vocab_size": size,
        "padded_vocab_size": padded,
        "make_vocab_size_divisible_by": _VOCABULARY_UNIT,
        "tokenizer_type": "HuggingFaceTokenizer" if checkpoint.tokenizer else None,
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": 1,
        "transformer_impl": "local",
        "use_legacy_models": False,
        "ckpt_format": "torch",
    }
    checkpoint = resized(checkpoint, padded)
    ranks = core_naming(ranks=tp).cut_ranks(checkpoint.config, checkpoint.tensors)

    def save(folder: Path) -> None:
        import torch

        args["params_dtype"] = getattr(torch, checkpoint.config.dtype)
        common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0, "iteration": 0}
        for rank, state in enumerate(ranks):
            path = folder / "release" / f"mp_rank_{rank:02d}" / RANK_FILE
            write_torch(path, common | {"model": state})
        (folder / TRACKER).write_text("release")

    return Target(ranks, save)
