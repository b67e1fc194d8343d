"""Messages from rank to rank over gloo: sends that do not block, and waits that can be ended."""

import contextlib
from collections import defaultdict, deque
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

RENDEZVOUS = timedelta(minutes=5)
FOREVER = timedelta(days=36500)  # a dead rank is noticed elsewhere, and an idle one is no fault

_DATA, _NEVER_SENT = 0, 1  # tags
_HEAD_BYTES = 1024  # a length and the start of a message; most need no second part
_MOMENT = timedelta(milliseconds=1)


class Wire:
    """A gloo group of its own. `address` is this host's; None leaves the choice to gloo."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        address: str | None,
        backlog: int = 64,
        rendezvous: timedelta = RENDEZVOUS,
    ) -> None:
        """A send blocks only when `backlog` earlier ones to that peer have not been received."""
        gloo = dist.ProcessGroupGloo
        if address is None:
            self.group = gloo(store, rank, size, rendezvous)
        else:
            options = gloo._Options()  # type: ignore[attr-defined]
            options._devices, options._timeout = [gloo.create_device(hostname=address)], rendezvous
            self.group = gloo(store, rank, size, options)
        self.group._set_default_timeout(FOREVER)
        self._backlog = backlog
        self._unfinished: dict[int, deque[dist.Work]] = defaultdict(deque)

    def send(self, tensor: Tensor, peer: int) -> None:
        """`tensor` must not be changed afterwards. One thread at a time."""
        unfinished = self._unfinished[peer]
        if len(unfinished) >= self._backlog:
            unfinished.popleft().wait(FOREVER)
        unfinished.append(self.group.send([tensor], peer, _DATA))  # type: ignore[attr-defined]

    def receive(self, tensor: Tensor, peer: int) -> Tensor:
        self.group.recv([tensor], peer, _DATA).wait(FOREVER)  # type: ignore[attr-defined]
        return tensor

    def send_bytes(self, data: bytes, peer: int) -> None:
        framed = bytearray(len(data).to_bytes(8, "little") + data).ljust(_HEAD_BYTES, b"\0")
        whole = torch.frombuffer(framed, dtype=torch.uint8)
        self.send(whole[:_HEAD_BYTES], peer)
        if len(whole) > _HEAD_BYTES:
            self.send(whole[_HEAD_BYTES:], peer)

    def receive_bytes(self, peer: int) -> bytes:
        framed = self._receive_part(_HEAD_BYTES, peer)
        end = 8 + int.from_bytes(framed[:8], "little")
        if end > _HEAD_BYTES:
            framed += self._receive_part(end - _HEAD_BYTES, peer)
        return framed[8:end]

    def abort(self) -> None:
        """Make every wait raise. Gloo's own `abort` does nothing, but a timeout closes a group."""
        for peer in range(self.group.size()):
            if peer != self.group.rank():
                with contextlib.suppress(RuntimeError):
                    never = self.group.recv([torch.empty(1)], peer, _NEVER_SENT)  # type: ignore[attr-defined]
                    never.wait(_MOMENT)

    def _receive_part(self, size: int, peer: int) -> bytes:
        return self.receive(torch.from_numpy(np.empty(size, np.uint8)), peer).numpy().tobytes()
