"""The life of a forked rank: load a shard, then run whatever rank 0 sends."""

import contextlib
import os
import queue
import select
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from gpt3dist.checkpoint.opening import open_checkpoint
from gpt3dist.generation.runner import Capacity
from gpt3dist.runtime.crew import Seat, require_version
from gpt3dist.runtime.links import connect, local_site
from gpt3dist.runtime.numa import cpus_of
from gpt3dist.runtime.placement import device_of, make_backend, may_spin, shard_of
from gpt3dist.runtime.rank import Rank
from gpt3dist.runtime.settings import Settings
from gpt3dist.runtime.watch import start_thread

_AWAKE_SECONDS = 0.002  # the next plan usually comes sooner than a sleeper could wake


def follow(
    number: int,
    orders: dict[str, Any],
    inbox_fd: int,
    memory_fds: list[int],
    store: str,
    report: Callable[..., None],
) -> None:
    settings, capacity = Settings(**orders["settings"]), Capacity(**orders["capacity"])
    torch.set_num_threads(settings.threads or 1)
    device, spin = device_of(settings, number), may_spin(settings, settings.ranks)
    if cpus := cpus_of(settings, Seat(tuple(range(settings.ranks)), number)):
        os.sched_setaffinity(0, cpus)
    links = connect(settings, number, local_site(settings, number, memory_fds, store), device, spin)
    checkpoint = open_checkpoint(settings.model, tokenizer=settings.tokenizer, lora=settings.lora)
    require_version(checkpoint, orders["files_version"])
    ops = make_backend(settings, device, spin)
    shard = shard_of(settings, checkpoint.config, number)
    tensors = checkpoint.tensors_for(settings.dtype, settings.quantize)
    rank = Rank(shard, tensors, ops, links, capacity)
    checkpoint.files.check()
    del checkpoint, tensors
    report(ready=number)

    inbox = Connection(inbox_fd, writable=False)
    sends_over_nccl = links.send and device.type == "cuda"
    for message in _read_ahead(inbox) if sends_over_nccl else _read(inbox, spin):
        rank.obey(np.frombuffer(message, np.int32))


def _read(inbox: Connection, spin: bool) -> Iterator[bytes]:
    waiting = select.poll()
    waiting.register(inbox, select.POLLIN)
    while True:
        deadline = time.perf_counter() + _AWAKE_SECONDS
        while spin and not waiting.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()
        yield inbox.recv_bytes()


def _read_ahead(inbox: Connection) -> Iterator[bytes]:
    """Reads on another thread.

    A send over NCCL can block this rank until rank 0 receives, and rank 0 may first be writing the
    next plan, which need not fit in the pipe.
    """
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        with contextlib.suppress(EOFError):  # the supervisor ends this rank
            while True:
                messages.put(inbox.recv_bytes())

    start_thread("plans", read)
    while True:
        yield messages.get()
