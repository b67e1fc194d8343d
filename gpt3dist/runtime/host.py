"""The cores and memory that this process may really use, containers included."""

import ctypes
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def usable_cores() -> int:
    """Physical cores: a second thread on a core adds neither bandwidth nor arithmetic."""
    cpus = os.sched_getaffinity(0)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({_read(Path(topology.format(cpu))) or cpu for cpu in cpus})
    for folder in _cgroups("cpu"):
        quota = _numbers(folder, "cpu.max") or _numbers(
            folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def free_memory() -> int:
    """Bytes that can be taken without swapping; the page cache counts as free."""
    import psutil

    free = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        for limit in _numbers(folder, "memory.max", "memory.limit_in_bytes"):
            stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            held = stat.get("anon") or stat.get("total_rss") or 0
            free = min(free, limit - int(held))
    return max(free, 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either version of the interface."""
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            inner = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (inner, *inner.parents))


def _numbers(folder: Path, *files: str) -> list[int]:
    """The words for no limit, which are "max" and -1, are left out."""
    return [int(word) for file in files for word in _read(folder / file).split() if word.isdigit()]


def _read(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def release_heap() -> None:
    """Give back what glibc has kept of freed memory. Other C libraries lack the call."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def memory_file() -> int:
    """The descriptor of a new file in memory. conda's Python has no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"gpt3dist", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
