"""Timing every contestant on one model at one precision, with the same prompts."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gpt3dist.bench.floor import floor_seconds
from gpt3dist.bench.limits import measure_limits
from gpt3dist.bench.workloads import PromptSource, Workload
from gpt3dist.checkpoint import open_checkpoint
from gpt3dist.runtime.placement import settle
from gpt3dist.runtime.settings import Settings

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
        self._best = dict.fromkeys(rules.workloads, math.inf)  # of the peers so far

    def run(self) -> Iterator[Record]:
        """Gives the record so far after each cell."""
        precision, rules = self._precision, self._rules
        kind = {"quantize": "int8"} if precision == "int8" else {"dtype": precision}
        settings = Settings(device="cpu", threads=rules.threads, **kind)
        limits = measure_limits(settle(settings, self._config, 1))
        rows = {
            w.name: {"floor": floor_seconds(w, self._config, precision, limits), "cells": []}
            for w in rules.workloads
        }
        record = {"model": self._name, "precision": precision, **asdict(limits), "rows": rows}
        for engine in rules.engines:
            for variant in CONTESTANTS[engine].variants.get(precision, ("",)):
                for workload, cell in self._cells(engine, variant):
                    who = {"engine": engine, "variant": variant}
                    rows[workload.name]["cells"].append(who | cell)
                    yield record
                    where = self._name, precision, engine, variant, workload.name
                    print(*filter(None, where), cell, file=sys.stderr)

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

    def _cells(self, engine: str, variant: str) -> Iterator[tuple[Workload, Record]]:
        rules, converted = self._rules, self.convert(engine)
        waiting, trouble = list(rules.workloads), converted if "status" in converted else None
        while waiting and not trouble:  # stopping a run may end the process
            with closing(Process(engine, rules.folder, rules.threads)) as process:
                loaded = process.ask(
                    "load",
                    distribution=CONTESTANTS[engine].distribution,
                    model=converted["model"],
                    precision=self._precision,
                    threads=rules.threads,
                    variant=variant,
                )
                if "status" in loaded:
                    trouble = loaded
                    break
                for warm_up in _WARM_UPS:
                    self._run(process, warm_up, self._prompts[warm_up][0], math.inf)
                while waiting:
                    workload = waiting.pop(0)
                    yield workload, loaded | self._cell(process, workload, engine != OURS)
                    if not process.alive:
                        break
        for workload in waiting:
            yield workload, {"status": trouble["status"], "reason": trouble["reason"]}

    def _cell(self, process: Process, workload: Workload, peer: bool) -> Record:
        best = self._best[workload] if peer else math.inf
        limit, runs = self._rules.patience * best + COLD_SECONDS, []
        for prompts in self._prompts[workload]:
            reply = self._run(process, workload, prompts, limit)
            if reply.get("status") == "stopped":
                if runs:
                    break
                return reply | {"limit": limit}
            if "status" in reply:
                return reply
            if shortfall := workload.shortfall(reply["tokens"]):
                return {"status": "failed", "reason": shortfall}
            runs.append(round(reply["seconds"], 5))
            if min(runs) > REPEAT_WITHIN * best + (COLD_SECONDS if len(runs) == 1 else 0):
                break
        if peer:
            self._best[workload] = min(best, *runs)
        return {"status": "timed", "seconds": min(runs), "runs": runs}

    def _run(
        self, process: Process, workload: Workload, prompts: list[list[int]], limit: float
    ) -> Record:
        alarm = limit if math.isfinite(limit) else 0
        return process.ask("run", prompts=prompts, options=workload.options(), limit=alarm)
