"""Everything that decides a job's bytes, so that a resumed job is known to be the same job."""

import hashlib
import json
import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from gpt3dist.generator import Generator
from gpt3dist.jobs.source import Source
from gpt3dist.jobs.task import Task

_LONGEST_KEPT = 200  # characters of an option's value; a longer one is kept as its hash
_REVISION = 3  # of the kernels' rounding; records from 0.1.0 have none, which counts as 1
_STRETCH = 1024  # revision 3 changed attention over more positions than this
# Instruction sets that give an older one's bits, except that zen5 has its own way with fp32.
_ROUNDS_LIKE = {"avxvnni": "avx2", "zen5": "avx512bf16"}


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=dict).encode()).hexdigest()


def describe_task(source: Source, task: Task) -> dict[str, Any]:
    """What is known before the model is loaded."""
    options = {}
    for name, value in sorted({**task.options, "score": task.score, "format": task.format}.items()):
        text = json.dumps(value, default=dict)
        options[name] = json.loads(text) if len(text) <= _LONGEST_KEPT else _digest(value)[:16]
    return {"input": source.digest, "options": options}


def task_change(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    if saved["input"] != now["input"]:
        return "from a different input"
    return _change(saved["options"], now["options"])


def _change(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    def shown(value: Any) -> str:
        return "unset" if value is None else json.dumps(value)

    changes = [
        f"{name} {shown(saved.get(name))} (now {shown(now.get(name))})"
        for name in sorted({*saved, *now})
        if saved.get(name) != now.get(name)
    ]
    return f"with {', '.join(changes)}" if changes else None


def _has_own_bits(arithmetic: Mapping[str, Any]) -> bool:
    plain_fp32 = arithmetic["dtype"] == "float32" and not arithmetic["quantize"]
    return plain_fp32 and arithmetic["instruction set"] == "zen5"


def _carried_over(saved: dict[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """A job outlives its release, and may move between instruction sets that round alike. One from
    0.1.0 goes on with whatever its processor runs today."""
    before, isa = saved.get("instruction set", ""), now["instruction set"]
    alike = _ROUNDS_LIKE.get(before, before) == _ROUNDS_LIKE.get(isa, isa)
    if "revision" in saved and (_has_own_bits(saved) or _has_own_bits(now)):
        alike = False
    revision = max(saved.get("revision", 1), _REVISION)  # a later release's job is refused
    return saved | {"revision": revision, "instruction set": isa if alike else before}


class ModelIdentity:
    """The weights are hashed only if their files look different, or else beside a job's start."""

    def __init__(self, generator: Generator, outputs: set[Path]) -> None:
        settings = generator.settings
        self._checkpoint = generator.checkpoint
        self._reads_far = generator.config.max_positions > _STRETCH
        self._arithmetic = {
            "dtype": settings.dtype,
            "quantize": settings.quantize,
            "backend": settings.backend,
            "device": settings.device.partition(":")[0],
            "instruction set": _instruction_set() if settings.backend == "native" else None,
            "revision": _REVISION,
        }
        places = [place for place in (settings.model, settings.tokenizer, settings.lora) if place]
        files = [sorted(_stamps(Path(place), outputs)) for place in places]
        self._files = _digest([places, files]) if settings.model else None
        self._abandoned = threading.Event()

    def change(self, saved: Mapping[str, Any]) -> str | None:
        now = self._arithmetic
        if change := _change(_carried_over(saved["arithmetic"], now), now):
            return change
        untouched = self._files and saved["files"] == self._files
        if untouched or saved["model"] == self._checkpoint.fingerprint():
            return None
        return "with a different model, adapter or tokenizer"

    def rows_that_round_differently(self, saved: Mapping[str, Any]) -> str | None:
        """Than in the release that started a job which is otherwise unchanged."""
        now, revision = self._arithmetic, saved["arithmetic"].get("revision", 1)
        if now["backend"] != "native":
            return None
        if revision < 2 and (_has_own_bits(now) or now["quantize"]):
            return "remaining rows"
        if revision < 3 and self._reads_far:
            return f"remaining rows of more than {_STRETCH:,} tokens"
        return None

    def describe(self) -> Future[dict[str, Any]]:
        def work() -> dict[str, Any]:
            model = self._checkpoint.fingerprint(self._abandoned)
            return {"arithmetic": self._arithmetic, "model": model, "files": self._files}

        pool = ThreadPoolExecutor(1, "gpt3dist-fingerprint")
        future = pool.submit(work)
        pool.shutdown(wait=False)
        return future

    def close(self) -> None:
        self._abandoned.set()


def _instruction_set() -> str:
    from gpt3dist.ops.native.library import Engine

    return Engine().isa


def _stamps(place: Path, outputs: set[Path]) -> Iterator[tuple[str, int, int, int]]:
    """The change time moves with any write, even if the modification time is set back."""
    walk = os.walk(place, followlinks=True)
    files = [Path(folder, name) for folder, _, names in walk for name in names]
    for file in (place, *files):
        if file.is_file() and file.resolve() not in outputs:
            status = file.stat()
            yield str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns
