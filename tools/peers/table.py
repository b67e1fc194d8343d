"""The results as Markdown, padded so that a terminal shows them well too."""

from collections.abc import Iterator

from .environments import CONTESTANTS
from .standings import Record, Standing, mean_lead, standings, title


def tables(results: Record) -> str:
    races = results["races"]
    return "\n\n".join([*("\n".join(_race(race)) for race in races), "\n".join(_summary(results))])


def _race(race: Record) -> Iterator[str]:
    rows = standings(race)
    engines = [name for name in CONTESTANTS if any(name in row.cells for row in rows)]
    yield (
        f"**{title(race)}**, in seconds. The machine read {race['bandwidth'] / 1e9:.0f} GB/s "
        f"and peaked at {race['peak'] / 1e9:,.0f} Gop/s.\n"
    )
    titles = [CONTESTANTS[name].title for name in engines]
    lines = [["Workload", *titles, "Best peer", "Lead", "Target", "Floor"]]
    for row in rows:
        best = CONTESTANTS[row.best_peer["engine"]].title if row.best_peer else ""
        target = f"{row.target}x {row.verdict or ''}" if row.target else ""
        floor = f"{row.floor:.3f}" + (f" ({row.floor / row.seconds:.0%})" if row.seconds else "")
        cells = [_cell(row.cells.get(name)) for name in engines]
        lines.append([row.workload, *cells, best, _times(row.lead), target, floor])
    lines.append(["geometric mean", *[""] * (len(engines) + 1), _times(mean_lead(rows)), "", ""])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        yield f"| {' | '.join(map(str.ljust, line, widths))} |"
    for name, row in race["rows"].items():
        for cell in row["cells"]:
            if cell["status"] == "failed":
                reason = " ".join(cell["reason"].split())
                yield f"\n{cell['engine']} {cell['variant']} failed on {name}: {reason}"


def _summary(results: Record) -> Iterator[str]:
    rows: list[Standing] = [row for race in results["races"] for row in standings(race)]
    if lead := mean_lead(rows):
        verdicts = [row.verdict for row in rows if row.verdict]
        yield (
            f"Lead over the best peer: {_times(lead)}, the geometric mean of "
            f"{sum(bool(row.lead) for row in rows)} cells. Targets met: "
            f"{len(verdicts) - verdicts.count('missed')} of {len(verdicts)}."
        )
    versions = {
        f"{CONTESTANTS[name].distribution} {cell['version']}"
        for row in rows
        for name, cell in row.cells.items()
        if "version" in cell
    }
    yield (
        f"{results['processor']}, {results['threads']} threads, best of up to {results['repeats']} "
        f"runs; {', '.join(sorted(versions))}. `>` marks a run that was stopped at that time. "
        "Beside the floor is the share of its speed that gpt3dist reached."
    )


def _cell(cell: Record | None) -> str:
    if cell is None:
        return "not run"
    if cell["status"] == "stopped":
        return f"> {cell['limit']:.2f}"
    return f"{cell['seconds']:.3f}" if cell["status"] == "timed" else cell["status"]


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""
