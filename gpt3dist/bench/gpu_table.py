"""The GPU benchmark's figures beside their targets. A figure that was not measured says so."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpt3dist.bench.workloads import WORKLOADS

Figures = Mapping[str, Any]
_MISSING = "not measured"


def tables(figures: Figures) -> str:
    sections = _device(figures), _matmuls(figures), _targets(figures), _leads(figures)
    return "\n\n".join("\n".join(section) for section in sections)


def _device(figures: Figures) -> Iterator[str]:
    copies = _show(figures.get("copy bytes/s"), 1e-12, "{:.2f} TB/s")
    peak = _show(figures.get("bf16 op/s"), 1e-12, "{:.0f} TFLOP/s")
    yield f"Device: {figures.get('device', _MISSING)}. Copies: {copies}. bf16 matmuls: {peak}."


def _matmuls(figures: Figures) -> Iterator[str]:
    yield from _header("A layer's matmuls", "Rows", "Kernel", "cuBLAS")
    wins: dict[int, bool] = {}
    for key, library in figures.items():
        if key.startswith("matmul/") and key.endswith("/cuBLAS"):
            _, name, rows, _ = key.split("/")
            kernel = figures[f"matmul/{name}/{rows}/kernel"]
            wins[int(rows)] = wins.get(int(rows), True) and kernel < library
            yield _row(name, rows, *(_show(time, 1e6, "{:.0f} us") for time in (kernel, library)))
    if wins:
        first_loss = min((rows for rows in wins if not wins[rows]), default=max(wins) + 1)
        best = max((rows for rows in wins if rows < first_loss), default=0)
        yield f"\nSMALL_BATCH_ROWS is {figures['small batch rows']}; these times suggest {best}."


def _targets(figures: Figures) -> Iterator[str]:
    yield from _header("Workload", "Measured", "Target")
    copies = figures.get("copy bytes/s")
    for key, rate in figures.items():
        if key.startswith("decode bytes/s/"):
            name = key.rpartition("/")[2]
            share = _show(copies and rate / copies, 100, "{:.0f}% of copies")
            target = "2.0 TB/s" if name == "llama-1b" else "85% of copies"
            yield _row(f"Batch-1 decode, {name}", f"{rate / 1e12:.2f} TB/s, {share}", target)
    rate = _show(figures.get("large batch tokens/s"), 1, "{:,.0f} tokens/s")
    yield _row("Large batch", rate, "16,000 tokens/s")
    yield _row("Width-256 beams", _show(figures.get("wide beam s"), 1e3, "{:.1f} ms"), "17 ms")


def _leads(figures: Figures) -> Iterator[str]:
    yield from _header("Workload", "gpt3dist", "Dynamic cache", "Static cache", "Lead", "Target")
    for name in WORKLOADS:
        times = [figures.get(f"{way}/{name}") for way in ("gpt3dist", "dynamic", "static")]
        ours, dynamic, static = times
        # Without the compiled baseline, a lead would flatter.
        lead = min(dynamic, static) / ours if ours and dynamic and static else None
        target = 8 if name.startswith("beam") else 1 if name == "prefill" else 2
        shown = (_show(time, 1e3, "{:.1f} ms") for time in times)
        yield _row(name, *shown, _show(lead, 1, "{:.1f}x"), f"{target}x")


def _show(value: float | None, unit: float, form: str) -> str:
    return _MISSING if value is None else form.format(value * unit)


def _header(*names: str) -> list[str]:
    return [_row(*names), _row(*["---"] * len(names))]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
