"""A live megatron-core GPTModel, read as a checkpoint by all of its ranks together."""

import dataclasses
import math
import re
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gpt3dist.arguments import dtype_name
from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.megatron_args import args_from_core
from gpt3dist.checkpoint.megatron_bridge import check_provider
from gpt3dist.checkpoint.megatron_settings import is_classified, refusal
from gpt3dist.checkpoint.megatron_state import from_megatron_state
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.vocabulary import resized
from gpt3dist.ops.weight import to_numpy

_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_OF_THE_MODEL = (
    "max_sequence_length",
    "position_embedding_type",
    "rotary_base",
    "rotary_percent",
    "share_embeddings_and_output_weights",
)


class LiveModel:
    """`model` may be wrapped, and may be the list of a virtual pipeline's chunks."""

    def __init__(self, model: Any) -> None:
        from megatron.core.models.gpt import GPTModel

        self._chunks = [_unwrapped(m) for m in (model if isinstance(model, list) else [model])]
        if not self._chunks or not all(isinstance(chunk, GPTModel) for chunk in self._chunks):
            raise TypeError(f"from_megatron takes a megatron-core GPTModel, not {type(model)}")
        groups = self._chunks[0].pg_collection
        self.tp, self.pp, self.group = groups.tp.size(), groups.pp.size(), groups.mp
        self.rank = groups.pp.rank() * self.tp + groups.tp.rank()
        self.device = next(self._chunks[0].parameters()).device

    def checkpoint(self, vocab_size: int | None) -> Checkpoint:
        """Each read of its tensors is a broadcast, so all ranks must read the same, in order."""
        own = self._parameters()
        listing = {name: (tuple(value.shape), value.dtype) for name, value in own.items()}
        listings: list[Any] = [None] * self.group.size()
        dist.all_gather_object(listings, (self.rank, dist.get_rank(), listing), self.group)
        states: list[dict[str, lazy.Stored]] = [{} for _ in range(self.tp)]
        for rank, owner, listing in listings:
            for name, (shape, dtype) in listing.items():
                read = partial(self._broadcast, own.get(name), owner, dtype)
                states[rank % self.tp][name] = lazy.Lazy(shape, np.dtype(dtype_name(dtype)), read)
        config, tensors = from_megatron_state(self._args(), states, "the megatron-core model")
        if vocab_size and vocab_size > config.vocab_size:
            raise ValueError(
                f"the vocabulary has {vocab_size} tokens, and the model {config.vocab_size} rows"
            )
        weight: Any = tensors["layers.0.mlp.up.weight"]  # a live model is never quantized
        stored: Any = dtype_name(weight.dtype)
        checkpoint = Checkpoint(config=dataclasses.replace(config, dtype=stored), tensors=tensors)
        return resized(checkpoint, vocab_size or config.vocab_size)

    def _parameters(self) -> dict[str, Tensor]:
        """By their names in the whole model: each stage and chunk counts its layers from 0."""
        parameters = {}
        for chunk in self._chunks:
            for name, value in chunk.named_parameters():
                if local := _LAYER.search(name):
                    number = chunk.decoder.layers[int(local[0])].layer_number
                    name = _LAYER.sub(str(number - 1), name)
                parameters[name] = value.detach()
        return parameters

    def _broadcast(
        self, value: Tensor | None, owner: int, dtype: torch.dtype, index: lazy.Index
    ) -> np.ndarray:
        part = torch.empty(lazy.extent(index), dtype=dtype, device=self.device)
        if owner == dist.get_rank() and value is not None:
            part.copy_(value[index])
        dist.broadcast(part, owner, self.group)
        return to_numpy(part)

    def _args(self) -> dict[str, Any]:
        model = self._chunks[0]
        check_config(model.config)
        fields = vars(model.config) | {name: getattr(model, name) for name in _OF_THE_MODEL}
        if model.position_embedding_type == "rope":
            rope = model.rotary_pos_emb
            fields["rotary_seq_len_interpolation_factor"] = rope.seq_len_interpolation_factor
            if model.rotary_scaling:
                fields["scale_factor"] = _llama3_factor(rope.inv_freq, model.rotary_base)
        activation = model.config.activation_func
        return args_from_core(fields, getattr(activation, "__name__", repr(activation)))


def check_config(config: Any) -> None:
    """Refuses a setting of a newer megatron-core than we know, unless it has its default."""
    if type(config).__module__.startswith("megatron.bridge.") and hasattr(config, "provide"):
        check_provider(type(config).__name__)
    for kind in type(config).__mro__:
        if kind.__module__.startswith("megatron.core.") and dataclasses.is_dataclass(kind):
            for field in dataclasses.fields(kind):
                if is_classified(field.name):
                    continue
                factory, value = field.default_factory, getattr(config, field.name)
                if value != (field.default if factory is dataclasses.MISSING else factory()):
                    raise refusal(field.name, value, "gpt3dist does not know")


def _unwrapped(model: Any) -> Any:
    while hasattr(model, "module"):
        model = model.module
    return model


def _llama3_factor(frequencies: Tensor, base: float) -> float:
    """GPTModel does not keep `rope_scaling_factor`, but its lowest frequency shows it."""
    plain = base ** (1 / len(frequencies) - 1)
    kept = min(max((8192 * plain / (2 * math.pi) - 1) / 3, 0), 1)  # the share that is not scaled
    return 1 if kept == 1 else round((1 - kept) / (float(frequencies[-1]) / plain - kept), 3)
