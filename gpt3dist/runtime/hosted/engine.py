"""Making an engine from a copy of a live model's weights, and making it again."""

import dataclasses
import itertools
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.errors import CheckpointError
from gpt3dist.generation.loop import Loop
from gpt3dist.model.layout import canonical_tensors
from gpt3dist.runtime.cluster.hub import Hub
from gpt3dist.runtime.cluster.team import Team
from gpt3dist.runtime.engine import Engine
from gpt3dist.runtime.hosted.live_model import LiveModel
from gpt3dist.runtime.hosted.mirror import Mirror, Reflection, Source
from gpt3dist.runtime.placement import shard_of
from gpt3dist.runtime.settings import Settings
from gpt3dist.text import Tokenizer

_serials = itertools.count()  # every rank makes the same engines in the same order


@dataclasses.dataclass(frozen=True)
class Hosting:
    """What is needed to make the engine, and to make it again from newer weights."""

    model: LiveModel
    settings: Settings
    speculate: bool
    tokenizer: Tokenizer | None
    vocab_size: int | None


class HostedEngine(Engine):
    """Its collectives have groups of their own, since a step can outlast a cancelled stream."""

    loop: Mirror

    def __init__(self, hosting: Hosting, replaces: "HostedEngine | None" = None) -> None:
        self.hosting, model = hosting, hosting.model
        settings = dataclasses.replace(
            hosting.settings,
            tp=model.tp,
            pp=model.pp,
            device=str(model.device),
            threads=hosting.settings.threads or torch.get_num_threads(),
        )
        if replaces:
            replaces.loop.drain()
        slices: dict[str, Tensor] = {}
        checkpoint = _copied(hosting, settings, slices)
        if replaces:
            replaces.close()
        store = dist.PrefixStore(f"gpt3dist{next(_serials)}", model.group.get_group_store())
        hub = Hub(store, model.number, settings.ranks)
        self._team = Team(hub, settings.ranks, sits_alone=model.device.type == "cuda")
        super().__init__(settings, hosting.speculate, self._team, lambda: checkpoint)
        slices.clear()

    def _start_loop(self) -> Mirror:
        if self._team.seat.number:
            return Reflection(self._team, self.member)
        loop = super()._start_loop()
        assert isinstance(loop, Loop)
        return Source(self._team, loop)


def _copied(hosting: Hosting, settings: Settings, slices: dict[str, Tensor]) -> Checkpoint:
    """Puts this rank's slices in `slices`. The engine cuts a model otherwise than Megatron does."""
    tokenizer = hosting.tokenizer
    live = hosting.model.checkpoint(
        hosting.vocab_size or (tokenizer.vocab_size if tokenizer else None)
    )
    shard = shard_of(settings, live.config, hosting.model.number)
    tensors = {}
    for name, spec in canonical_tensors(live.config).items():
        whole = lazy.whole(live.tensors[name])
        if shard.holds(name):
            slices[name] = whole[shard.index(spec)].clone()
        tensors[name] = lazy.Lazy(spec.shape, whole.dtype, partial(_own_slice, slices, name))
    return dataclasses.replace(live, tensors=tensors, tokenizer=tokenizer)


def _own_slice(slices: dict[str, Tensor], name: str, index: lazy.Index) -> Tensor:
    if name not in slices:
        raise CheckpointError(
            "a Generator made by from_megatron cannot export its model; "
            "save a Megatron checkpoint and use `gpt3dist convert`"
        )
    return slices[name]
