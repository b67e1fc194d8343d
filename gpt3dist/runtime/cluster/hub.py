"""Ranks that a launcher started, joined to the first of them: messages, heartbeats and failures."""

import contextlib
import json
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import torch.distributed as dist

from gpt3dist.errors import EngineError
from gpt3dist.runtime.timeouts import CHECKS, timeout_seconds
from gpt3dist.runtime.watch import CLOSED, Watch, failure_report, start_thread
from gpt3dist.runtime.wire import Wire

# Heartbeats start once the ranks are connected. Until then the limits are multiples of the timeout:
# by default 30 minutes to join, as a host may be downloading the model, and 5 to connect.
_JOIN_TIMEOUTS, _CONNECT_TIMEOUTS = 60, 10
_BEAT, _DATA, _FAILURE, _GOODBYE = b"b", b"d", b"f", b"g"  # a message's first byte


def join_timeout() -> timedelta:
    return timedelta(seconds=_JOIN_TIMEOUTS * timeout_seconds())


@contextlib.contextmanager
def joining() -> Iterator[None]:
    """Names the cause of torch.distributed's errors during the rendezvous."""
    try:
        yield
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise EngineError(f"not every rank has joined the launch: {reason}") from error


class Hub:
    """Rank 0 hears from every rank, and tells them all of the first failure or goodbye.

    The first ranks of the hosts also exchange heartbeats, since the link between two hosts can
    fail while both still reach rank 0.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size, self.watch = store, rank, size, Watch()
        self.parted = False  # it ended with a goodbye, not a failure
        self._timeout = timeout_seconds()
        with joining():
            self.hosts = self._exchange("host", _host())
            self.address = "127.0.0.1" if len(set(self.hosts)) == 1 else self._outward_address()
            patience = timedelta(seconds=_CONNECT_TIMEOUTS * self._timeout)
            prefixed = dist.PrefixStore("hub", store)
            self._wire = Wire(prefixed, rank, size, self.address, rendezvous=patience)
        self.peers = range(1, size) if rank == 0 else range(1)
        firsts = {self.hosts.index(host) for host in set(self.hosts)}
        self._watched = {*self.peers, *(firsts - {rank} if rank in firsts else ())}
        self._mail = {peer: deque[bytes]() for peer in self.peers}
        self._missed = dict.fromkeys(self._watched, 0)
        self._gone = {peer: threading.Event() for peer in self._watched}
        self._sending, self._ended = threading.Lock(), threading.Event()
        self.watch.on_error(self._pass_on)
        self._threads = [start_thread("listener", self._listen, peer) for peer in self._watched]
        self._threads += [start_thread("beat", self._beat), start_thread("judge", self._judge)]

    def tell(self, data: bytes, peer: int | None = None) -> None:
        """From rank 0 to `peer` or to all, or from another rank to rank 0."""
        with self._sending:
            self._post(_DATA + data, self.peers if peer is None else [peer])

    def hear(self, peer: int) -> bytes:
        """What was told before a failure or goodbye is still heard."""
        self.watch.wait_for(lambda: self._mail[peer])
        return self._mail[peer].popleft()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by way of JSON. Every rank calls this."""
        if self.rank:
            self.tell(json.dumps(value).encode())
            return json.loads(self.hear(0))
        values = json.dumps([value, *(json.loads(self.hear(peer)) for peer in self.peers)])
        self.tell(values.encode())
        return json.loads(values)

    def blame(self, symptom: Exception) -> Exception:
        if (cause := self.watch.explain(symptom)) is symptom:
            self.watch.fail_as_reported(failure_report(self.rank, symptom))
        return cause

    def part(self) -> None:
        with self.watch.changed:
            self.parted = self.parted or self.watch.error is None
            self.watch.fail(EngineError(CLOSED))

    def close(self) -> None:
        """After a failure or `part`. A thread left waiting in gloo could abort Python's exit."""
        for thread in self._threads:
            thread.join()
        vars(self).pop("_wire", None)

    def _exchange(self, name: str, value: str) -> list[str]:
        """`gather` by way of the store, before there is a wire."""
        self.store.set(f"{name}{self.rank}", value)
        keys = [f"{name}{rank}" for rank in range(self.size)]
        self.store.wait(keys, join_timeout())
        return [bytes(found).decode() for found in self.store.multi_get(keys)]

    def _outward_address(self) -> str | None:
        """The one that leads to the master. Gloo would take the host name's, often a loopback."""
        master = os.environ.get("MASTER_ADDR")
        # Debian resolves a host's own name to a loopback, so the master asks the others.
        seen = self._exchange("master", _resolved(master) if master else "")
        real = [address for address in seen if address and not ip_address(address).is_loopback]
        return _source_address(real[0]) if real and not os.getenv("GLOO_SOCKET_IFNAME") else None

    def _post(self, message: bytes, peers: Iterable[int]) -> None:
        for peer in peers:
            with contextlib.suppress(RuntimeError):  # its listener reports the broken link
                self._wire.send_bytes(message, peer)

    def _pass_on(self, error: Exception) -> None:
        self._ended.set()
        report = json.dumps({"kind": type(error).__name__, "error": str(error)}).encode()
        if self._sending.acquire(timeout=1):  # or a sender is stuck on a cut link
            self._post(_GOODBYE if self.parted else _FAILURE + report, self._watched)
            self._sending.release()
        deadline = time.monotonic() + 1  # closing sooner could lose the message
        for gone in self._gone.values():
            gone.wait(deadline - time.monotonic())
        self._wire.abort()

    def _listen(self, peer: int) -> None:
        try:
            while True:
                message = self._wire.receive_bytes(peer)
                kind, data, self._missed[peer] = message[:1], message[1:], 0
                if kind == _DATA:
                    with self.watch.changed:
                        self._mail[peer].append(data)
                        self.watch.changed.notify_all()
                elif kind != _BEAT:
                    break
        except RuntimeError:
            kind = b""
        self._gone[peer].set()
        if kind == _GOODBYE:
            self.part()
        elif kind == _FAILURE:
            self.watch.fail_as_reported(json.loads(data))
        else:
            self.watch.fail(EngineError(f"rank {peer} has died or closed its connection"))

    def _beat(self) -> None:
        while not self._ended.wait(self._timeout / CHECKS):
            with self._sending:
                self._post(_BEAT, self._watched)

    def _judge(self) -> None:
        """Counts its own turns, not time, so a pause of this process is blamed on no other."""
        while not self._ended.wait(self._timeout / CHECKS):
            for peer in self._watched:
                self._missed[peer] += 1
                if self._missed[peer] > CHECKS:
                    silence = f"rank {peer} has not answered for {self._timeout:g} s"
                    self.watch.fail(EngineError(f"{silence}: its host or the link to it is down"))


def _host() -> str:
    """Equal for processes that can open each other's descriptors and share a loopback."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read() + "".join(os.readlink(f"/proc/self/ns/{ns}") for ns in ("pid", "net"))


def _source_address(target: str) -> str:
    family, kind, _, _, place = socket.getaddrinfo(target, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(place)  # only looks the route up; nothing is sent
        return route.getsockname()[0]


def _resolved(name: str) -> str:
    return str(socket.getaddrinfo(name, None)[0][4][0])
