"""One variant of one engine, which stays loaded between its turns."""

import math
import time
from pathlib import Path
from typing import Any

from gpt3dist.bench.workloads import Workload

from .environments import CONTESTANTS, Process

Record = dict[str, Any]
Prompts = list[list[int]]

REST_SECONDS = 0.3  # before a run, for the last engine's threads to stop spinning


class Entrant:
    def __init__(
        self,
        engine: str,
        variant: str,
        model: Record,
        warm_ups: list[tuple[Workload, Prompts]],
        folder: Path,
        threads: int,
    ) -> None:
        """`model` is the conversion's reply and the precision."""
        self.engine, self.label = engine, {"engine": engine, "variant": variant}
        self._settings = {
            "distribution": CONTESTANTS[engine].distribution,
            "model": model["model"],
            "precision": model["precision"],
            "threads": threads,
            "variant": variant,
        }
        self._warm_ups, self._folder, self._threads = warm_ups, folder, threads
        self._trouble = model if "status" in model else None
        self._process: Process | None = None

    def run(self, workload: Workload, prompts: Prompts, limit: float) -> Record:
        """The reply has `seconds`, or else a `status`."""
        if not self._trouble and not (self._process and self._process.alive):
            self._load()  # stopping a run may have ended the process
        if self._trouble:
            return {"status": self._trouble["status"], "reason": self._trouble["reason"]}
        time.sleep(REST_SECONDS)
        reply = self._ask(workload, prompts, limit)
        if reply.get("status") == "stopped":
            return reply | {"limit": limit}
        if "status" not in reply and (shortfall := workload.shortfall(reply["tokens"])):
            return {"status": "failed", "reason": shortfall}
        return reply

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def _load(self) -> None:
        self.close()
        self._process = Process(self.engine, self._folder, self._threads)
        loaded = self._process.ask("load", **self._settings)
        if "status" in loaded:
            self._trouble = loaded
            return self.close()
        self.label |= loaded
        for workload, prompts in self._warm_ups:
            self._ask(workload, prompts, math.inf)

    def _ask(self, workload: Workload, prompts: Prompts, limit: float) -> Record:
        assert self._process
        alarm = limit if math.isfinite(limit) else 0
        return self._process.ask("run", prompts=prompts, options=workload.options(), limit=alarm)
