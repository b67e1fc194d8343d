"""Timing every contestant on one model at one precision, with the same prompts."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpt3dist.bench.floor import floor_seconds
from gpt3dist.bench.limits import measure_limits
from gpt3dist.bench.workloads import PromptSource, Workload
from gpt3dist.checkpoint import open_checkpoint
from gpt3dist.runtime.placement import resolve_defaults
from gpt3dist.runtime.settings import Settings

from .entrant import Entrant
from .environments import CONTESTANTS, OURS, PACKAGES, Process

Record = dict[str, Any]

REPEAT_WITHIN = 1.5  # a peer that is further behind the best peer is not run again
COLD_SECONDS = 0.5  # added to both time rules: a first run may compile kernels for its shapes
_WARM_UPS = Workload("", (32,), 8), Workload("", (24, 40), 3, beam_width=2)


@dataclass(frozen=True)
class Rules:
    engines: list[str]
    workloads: list[Workload]
    folder: Path  # of the peers' environments, converted models and logs
    threads: int
    repeats: int
    patience: float  # a peer's run is stopped at this many times the best peer's seconds


class Race:
    def __init__(self, model: str, precision: str, rules: Rules) -> None:
        self._precision, self._rules, self._name = precision, rules, model
        self._model = os.path.abspath(model) if os.path.exists(model) else model
        checkpoint = open_checkpoint(model)
        self._config, source = checkpoint.config, PromptSource(checkpoint.load_tokenizer())
        for workload in rules.workloads:
            workload.check_fits(self._config.max_positions)
        self._prompts = {
            workload: [source.prompts(workload) for _ in range(rules.repeats)]
            for workload in (*rules.workloads, *_WARM_UPS)
        }

    def run(self) -> Iterator[Record]:
        """Gives the record so far after each workload."""
        precision, rules = self._precision, self._rules
        kind = {"quantize": "int8"} if precision == "int8" else {"dtype": precision}
        settings = Settings(device="cpu", threads=rules.threads, **kind)
        limits = measure_limits(resolve_defaults(settings, self._config, 1))
        rows = {
            w.name: {"floor": floor_seconds(w, self._config, precision, limits), "cells": []}
            for w in rules.workloads
        }
        record = {"model": self._name, "precision": precision, **asdict(limits), "rows": rows}
        with ExitStack() as stack:
            entrants = [
                stack.enter_context(closing(self._entrant(engine, variant)))
                for engine in rules.engines
                for variant in CONTESTANTS[engine].variants.get(precision, ("",))
            ]
            for workload in rules.workloads:
                cells = rows[workload.name]["cells"] = self._heat(workload, entrants)
                yield record
                for cell in cells:
                    print(self._name, precision, workload.name, cell, file=sys.stderr)

    def convert(self, engine: str) -> Record:
        """Gives the model as `engine` reads it, converting it the first time."""
        if engine not in PACKAGES:
            return {"model": self._model}
        name = f"{self._model.strip('/').replace('/', '--')}-{self._precision}"
        out = self._rules.folder / "models" / engine / name
        reply = {"model": str(out)}
        if not out.exists():
            with closing(Process(engine, self._rules.folder, self._rules.threads)) as process:
                reply |= process.ask(
                    "convert", source=self._model, precision=self._precision, out=str(out)
                )
        return reply

    def _entrant(self, engine: str, variant: str) -> Entrant:
        rules = self._rules
        return Entrant(
            engine,
            variant,
            self.convert(engine) | {"precision": self._precision},
            [(warm_up, self._prompts[warm_up][0]) for warm_up in _WARM_UPS],
            rules.folder,
            rules.threads,
        )

    def _heat(self, workload: Workload, entrants: list[Entrant]) -> list[Record]:
        """The engines take turns, so that a change in the machine's speed reaches them all."""
        runs: dict[Entrant, list[float]] = {entrant: [] for entrant in entrants}
        troubles: dict[Entrant, Record] = {}
        best = math.inf  # of the peers so far
        for prompts in self._prompts[workload]:
            for entrant, seconds in runs.items():
                peer = entrant.engine != OURS
                rival = best if peer else math.inf
                allowed = REPEAT_WITHIN * rival + (COLD_SECONDS if len(seconds) == 1 else 0)
                stopped = troubles.get(entrant, {}).get("status") == "stopped"
                if stopped or min(seconds, default=0) > allowed:
                    continue
                reply = entrant.run(workload, prompts, self._rules.patience * rival + COLD_SECONDS)
                if "status" in reply:
                    troubles[entrant] = reply
                    continue
                seconds.append(round(reply["seconds"], 5))
                if peer:
                    best = min(best, *seconds)
        return [_cell(entrant, runs[entrant], troubles.get(entrant)) for entrant in entrants]


def _cell(entrant: Entrant, runs: list[float], trouble: Record | None) -> Record:
    """A peer's good runs count even if another went wrong, since dropping them would flatter."""
    if trouble and (not runs or entrant.engine == OURS):
        return entrant.label | trouble
    return entrant.label | {"status": "timed", "seconds": min(runs), "runs": runs}
