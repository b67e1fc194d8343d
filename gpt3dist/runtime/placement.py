"""Settling what `auto` means on this machine, and where each rank runs."""

import dataclasses
import logging

import torch

from gpt3dist.errors import Argument, ArgumentError
from gpt3dist.model.config import GPT3Config
from gpt3dist.model.layout import Shard
from gpt3dist.ops.interface import Backend
from gpt3dist.ops.native.backend import NativeBackend
from gpt3dist.ops.native.library import Engine, is_built
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.runtime.host import usable_cores
from gpt3dist.runtime.settings import Settings

log = logging.getLogger("gpt3dist")

_HOW_TO_BUILD = "install a C++ compiler (g++ 11 or newer) and install gpt3dist again"


def settle(settings: Settings, config: GPT3Config, local_ranks: int) -> Settings:
    """The same settings with nothing left open. `local_ranks` share this host.

    A Triton back end that `auto` chose has yet to pass its self-test; see `Member`.
    """
    if settings.pp > config.num_layers:
        raise ArgumentError(
            Argument("pp"), f" ({settings.pp}) cannot exceed the {config.num_layers} layers"
        )
    device, backend = settings.device, settings.backend
    if device == "auto":
        device = "cuda" if backend != "native" and torch.cuda.is_available() else "cpu"
    if device != "cpu":
        _check_cards(device, backend, local_ranks)
    if backend == "native" and not is_built():
        raise ValueError(f"backend 'native' was not built; {_HOW_TO_BUILD}")
    if backend == "auto":
        backend = "triton" if device != "cpu" else "native" if is_built() else "torch"
        if backend == "torch":
            log.warning(
                "gpt3dist is on the slow torch back end, because its native kernels were not "
                "built; %s",
                _HOW_TO_BUILD,
            )
    return dataclasses.replace(
        settings,
        device=device,
        backend=backend,
        dtype=config.dtype if settings.dtype == "auto" else settings.dtype,
        quantize=settings.quantize or config.quantization,
        threads=settings.threads or max(1, usable_cores() // local_ranks),
    )


def cards(device: str) -> range:
    """`cuda:N` means the cards from N on."""
    return range(torch.device(device).index or 0, torch.cuda.device_count())


def shard_of(settings: Settings, config: GPT3Config, number: int) -> Shard:
    """Rank 0 is in the last stage, so the logits arise where tokens are chosen."""
    place, rank = divmod(number, settings.tp)
    return Shard(config, settings.tp, rank, settings.pp, settings.pp - 1 - place)


def device_of(settings: Settings, local_rank: int) -> torch.device:
    if settings.device == "cpu":
        return torch.device("cpu")
    usable = cards(settings.device)
    return torch.device("cuda", usable[local_rank % len(usable)])


def may_spin(settings: Settings, local_ranks: int) -> bool:
    return local_ranks * (settings.threads or 1) <= usable_cores()


def make_backend(settings: Settings, device: torch.device, spin: bool) -> Backend:
    dtype = getattr(torch, settings.dtype)
    if settings.backend == "native":
        return NativeBackend(dtype, settings.quantize, Engine(settings.threads or 1, spin))
    if settings.backend == "torch":
        return TorchBackend(dtype, settings.quantize, device)
    try:
        from gpt3dist.ops.triton import TritonBackend
    except ModuleNotFoundError as error:
        raise ValueError(f"backend 'triton' needs the package {error.name}") from error
    return TritonBackend(dtype, settings.quantize, device)


def _check_cards(device: str, backend: str, local_ranks: int) -> None:
    if backend == "native":
        raise ValueError(f"backend 'native' runs on the CPU, not on device {device!r}")
    if not cards(device):
        raise ValueError(f"device is {device!r}, but torch sees {torch.cuda.device_count()} GPUs")
    if local_ranks > len(cards(device)):
        log.warning(
            "%d ranks share %d GPU(s) and sum over gloo, which is slow; give each rank a card",
            local_ranks,
            len(cards(device)),
        )
