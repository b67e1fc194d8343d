"""The README's chart: gpt3dist's speed as a multiple of the best peer's."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from .environments import CONTESTANTS
from .standings import Record, mean_lead, standings, title

_BAR, _BEHIND, _INK, _FAINT = "#2563b8", "#c9752b", "#1f2328", "#59636e"


def draw(results: Record, path: Path) -> None:
    """The suffix of `path` chooses the format."""
    races = [(title(race), standings(race)) for race in results["races"]]
    races = [(name, rows) for name, rows in races if mean_lead(rows)]
    if not races:
        raise ValueError("there is nothing to draw: no workload has times for gpt3dist and a peer")
    every = [row for _, rows in races for row in rows if row.lead]
    workloads = list(dict.fromkeys(row.workload for row in every))
    longest = max(1, *(row.lead for row in every))
    size = max(9.0, 2.3 * len(races)), 2.0 + 0.32 * len(workloads)
    figure = Figure(figsize=size, layout="constrained", facecolor="white")
    figure.get_layout_engine().set(w_pad=0.1, h_pad=0.1)
    panels = figure.subplots(1, len(races), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (name, rows) in zip(panels, races, strict=True):
        leads = {workloads.index(row.workload): row.lead for row in rows if row.lead}
        colours = [_BAR if lead >= 1 else _BEHIND for lead in leads.values()]
        axes.barh(list(leads), list(leads.values()), height=0.66, color=colours)
        for at, lead in leads.items():
            where = max(lead, 1) + 0.025 * longest, at
            axes.text(*where, f"{lead:.{1 if lead >= 1.1 else 2}f}\u00d7", va="center", color=_INK)
        axes.axvline(1, color=_INK, linewidth=0.9, linestyle=(0, (3, 2)))
        heading = f"{name}\n{mean_lead(rows):.1f}\u00d7 geometric mean"
        axes.set_title(heading, loc="left", size=10, color=_INK)
        axes.set(xlim=(0, 1.3 * longest), ylim=(len(workloads) - 0.4, -0.6))
        axes.set_yticks(range(len(workloads)), workloads)
        axes.set_xticks([1], ["best peer"], size=9)
        axes.tick_params(length=0, colors=_INK)
        axes.spines[:].set_visible(False)
    peers = [
        contestant.title
        for engine, contestant in list(CONTESTANTS.items())[1:]
        if any(engine in row.cells for row in every)
    ]
    left = {"x": 0.01, "ha": "left"}
    heading = "Speed of gpt3dist as a multiple of the fastest peer's"
    figure.suptitle(heading, weight="bold", size=13, color=_INK, **left)
    note = f"Peers: {', '.join(peers)}. {results['processor']}, {results['threads']} threads."
    figure.supxlabel(note, size=8.5, color=_FAINT, **left)
    with mpl.rc_context({"svg.hashsalt": "gpt3dist"}):  # the same results give the same file
        figure.savefig(path, dpi=130, metadata={"Date": None})
