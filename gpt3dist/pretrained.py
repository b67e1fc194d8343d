"""The model as a torch module that loads from, and saves to, any supported checkpoint."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from gpt3dist import checkpoint as checkpoints
from gpt3dist.arguments import DTYPES, StrPath, dtype_name, one_of
from gpt3dist.checkpoint.files import Files
from gpt3dist.errors import CheckpointError
from gpt3dist.model.layout import Shard
from gpt3dist.ops.interface import Group, SingleRank
from gpt3dist.ops.weight import to_numpy
from gpt3dist.parallel.group import GroupLike, as_group
from gpt3dist.parallel.mappings import exchange
from gpt3dist.runtime.settings import launched_ranks
from gpt3dist.text import Tokenizer
from gpt3dist.training.gathering import whole_tensors
from gpt3dist.training.module import GPT3Module


class GPT3Model(GPT3Module):
    """This rank's part of a model. Make it with `from_pretrained`."""

    source: checkpoints.Checkpoint  # without its tensors: the tokenizer, end tokens and settings

    @classmethod
    def from_pretrained(
        cls,
        model: StrPath,
        *,
        tp: int | None = None,
        tp_group: GroupLike = None,
        device: torch.device | str = "auto",
        dtype: torch.dtype | str = "float32",
        tokenizer: StrPath | None = None,
        lora: StrPath | None = None,
        revision: str | int | None = None,
        sequence_parallel: bool = False,
        activation_checkpointing: bool = False,
        jit_fusion: bool = True,
        hidden_dropout: float | None = None,
        attention_dropout: float | None = None,
        query_key_layer_scaling: bool | None = None,
        fp32_residual: bool | None = None,
    ) -> Self:
        """Read this rank's slices, and return the model in evaluation mode.

        It is split over `tp_group`, or runs of `tp` ranks, or else all ranks of torchrun.
        The last four options default to the checkpoint's.
        """
        dtype = dtype_name(dtype)
        one_of("dtype", dtype, DTYPES)
        if tp is not None and tp_group is not None:
            raise ValueError("pass either tp or tp_group")
        source = checkpoints.open_checkpoint(
            model, tokenizer=tokenizer, lora=lora, revision=revision
        )
        options: dict[str, Any] = {
            "hidden_dropout": hidden_dropout,
            "attention_dropout": attention_dropout,
            "query_key_layer_scaling": query_key_layer_scaling,
            "fp32_residual": fp32_residual,
            "dtype": None if dtype == "auto" else dtype,
        }
        changes = {name: value for name, value in options.items() if value is not None}
        config = replace(source.config, quantization=None, **changes)
        device = _device(device)
        group = _join(tp, device) if tp_group is None else as_group(tp_group)
        _require_one_version(source, group, device)
        shard = Shard(config, group.size, group.rank)
        self = cls(shard, source.tensors_for(config.dtype), group, config.dtype, device)
        source.files.check()
        # Read now: by the time of `save_pretrained` a trainer may have replaced the folder.
        with contextlib.suppress(CheckpointError):  # raised again to whoever needs the tokenizer
            source = replace(source, tokenizer=source.load_tokenizer())
        self.source = replace(
            source, config=config, tensors={}, computed={}, fingerprinted={}, files=Files()
        )
        self.sequence_parallel, self.jit_fusion = sequence_parallel, jit_fusion
        self.activation_checkpointing = activation_checkpointing
        return self.eval()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.source.load_tokenizer()

    def save_pretrained(self, folder: StrPath, *, to: str = "hf", tp: int = 1) -> None:
        """Write a new checkpoint in the format `to`, in `tp` shards, with the tokenizer.

        Every rank of the group calls this, and returns once the first has written the folder.
        """
        weight, tensors = self._any_matrix(), {}
        for name, tensor in whole_tensors(self, self.shard, self.group):
            if self.group.rank == 0:
                tensors[name] = to_numpy(tensor.to("cpu", weight.dtype))
        stored: dict[str, Any] = {"dtype": dtype_name(weight.dtype)}
        trained = replace(self.source, config=replace(self.config, **stored), tensors=tensors)
        written = False
        try:
            if self.group.rank == 0:
                checkpoints.export(trained, Path(folder), to=to, tp=tp)
                written = True
        finally:
            written = bool(exchange(int(written), self.group, weight.device)[0])
        if not written:
            raise CheckpointError(f"{folder} was not written; the first rank's error says why")


def _require_one_version(
    source: checkpoints.Checkpoint, group: Group, device: torch.device
) -> None:
    """Each rank opens the files itself. Only copies, as on two hosts, are read to compare."""

    def agreed(digest: str) -> bool:
        return len(set(exchange(int(digest[:15], 16), group, device))) == 1

    if group.size > 1 and not agreed(source.files.version) and not agreed(source.fingerprint()):
        raise CheckpointError(
            "the ranks opened different versions of the model; give every host the same files, "
            "and let a trainer finish writing them"
        )


def _device(device: torch.device | str) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type != "cuda" or device.index is not None:
        return device
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def _join(tp: int | None, device: torch.device) -> Group:
    """This process's run of `tp` ranks."""
    if not dist.is_initialized() and launched_ranks() > 1:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    world = as_group(None)
    if tp is None or tp == world.size:
        return world
    if type(tp) is not int or tp < 1 or world.size % tp:
        raise ValueError(
            f"tp must divide the {world.size} running rank(s), and {tp!r} does not; "
            "start one process a rank with torchrun --nproc-per-node"
        )
    return SingleRank() if tp == 1 else as_group(dist.new_subgroups(tp)[0])
