"""Leads and targets, from a race's record."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .environments import OURS

Record = dict[str, Any]

GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"
RACES = (GPT2, "float32"), (SMOLLM2, "bfloat16"), (GPT2, "int8"), (SMOLLM2, "int8")
# The lead over the best peer, in each of RACES.
TARGETS = {
    "decode": (2, 1.8, 1.5, 1.5),
    "prefill": (1.15, 1.15, 1.7, 1.5),
    "batch": (1.35, 1.4, 2, 2),
    "sample": (2, 1.8, 3, 2.5),
    "beam-job": (3.5, 2.5, 7, 4),
    "beam-long": (4.5, 3, 8, 5),
    "beam-wide": (5, 3.5, 10, 6),
}
FLOOR_SHARE = 0.85  # of the floor's speed meets a target that lies beyond the floor


@dataclass(frozen=True)
class Standing:
    workload: str
    floor: float
    target: float | None
    cells: dict[str, Record]  # each engine's best variant

    @property
    def seconds(self) -> float | None:
        return self.cells.get(OURS, {}).get("seconds")

    @property
    def best_peer(self) -> Record | None:
        timed = [cell for name, cell in self.cells.items() if name != OURS and "seconds" in cell]
        return min(timed, key=_rank, default=None)

    @property
    def lead(self) -> float | None:
        return self.best_peer["seconds"] / self.seconds if self.best_peer and self.seconds else None

    @property
    def verdict(self) -> str | None:
        if not (self.lead and self.target):
            return None
        if self.lead >= self.target:
            return "met"
        # Decode's targets count on speculation, which the floor does not bound.
        beyond = self.workload != "decode" and self.best_peer["seconds"] / self.target < self.floor
        return (
            "met at the floor" if beyond and self.floor / self.seconds >= FLOOR_SHARE else "missed"
        )


def standings(race: Record) -> list[Standing]:
    key, result = (race["model"], race["precision"]), []
    for name, row in race["rows"].items():
        cells = {cell["engine"]: cell for cell in sorted(row["cells"], key=_rank, reverse=True)}
        target = TARGETS[name][RACES.index(key)] if key in RACES else None
        result.append(Standing(name, row["floor"], target, cells))
    return result


def mean_lead(rows: Iterable[Standing]) -> float | None:
    leads = [row.lead for row in rows if row.lead]
    return statistics.geometric_mean(leads) if leads else None


def title(race: Record) -> str:
    names = {GPT2: "GPT-2", SMOLLM2: "SmolLM2-360M"}
    precision = race["precision"].replace("bfloat", "bf").replace("float", "fp")
    return f"{names.get(race['model'], race['model'])} {precision}"


def _rank(cell: Record) -> tuple[int, float]:
    order = ("timed", "stopped", "failed", "unsupported").index(cell["status"])
    return order, cell.get("seconds", cell.get("limit", 0))
