"""Races gpt3dist against other engines on this CPU, at the same precision and thread count.

The engines take turns on the same token ids, each in a process of its own, so memory must hold
the model once for each (twice for OpenVINO, and for llama.cpp in bf16). Peers decode greedily,
except in `sample`; gpt3dist samples. A peer that is more than 1.5 times slower than the best peer
so far is not repeated, and one that exceeds --patience is stopped. The chart needs matplotlib.
"""

import json
import platform
import re
from pathlib import Path

import click
from peers.environments import CONTESTANTS, PACKAGES, python_of, set_up
from peers.race import Race, Rules
from peers.standings import RACES, Record
from peers.table import tables

from gpt3dist.bench.floor import PRECISIONS
from gpt3dist.bench.workloads import WORKLOADS
from gpt3dist.cli.flags import Decorator
from gpt3dist.cli.reporting import reported
from gpt3dist.runtime.host import usable_cores

BUILD = Path(__file__).resolve().parents[1] / "build"
FILE = click.Path(dir_okay=False, path_type=Path)


def some_of(flag: str, known: list[str], help: str) -> Decorator:
    """An option that takes names separated by commas, and gives them in the order of `known`."""

    def parse(context: click.Context, option: click.Parameter, value: str) -> list[str]:
        names = [click.Choice(known).convert(name, option, context) for name in value.split(",")]
        return [name for name in known if name in names]

    return click.option(flag, default=",".join(known), callback=parse, help=help)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--peers",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=BUILD / "peers",
    help="Folder for the peers' environments, converted models and logs.",
)
@click.option("--setup", is_flag=True, help="Install the peers and convert the models; no race.")
@click.option(
    "--race",
    "races",
    type=(str, click.Choice(PRECISIONS)),
    multiple=True,
    default=RACES,
    metavar="MODEL PRECISION",
    help=f"Repeat it for more. The precisions are {', '.join(PRECISIONS)}.",
)
@some_of("--engines", list(CONTESTANTS), "Engines to run.")
@some_of("--only", list(WORKLOADS), "Workloads to run.")
@click.option("--repeats", type=click.IntRange(1), default=5, help="The best one counts.")
@click.option("--threads", type=click.IntRange(1), default=usable_cores(), help="For each engine.")
@click.option(
    "--patience",
    type=click.FloatRange(1),
    default=1.5,
    help="Stop a peer at this many times the best peer's seconds, plus 0.5 s; inf never does.",
)
@click.option("--json", "output", type=FILE, default=BUILD / "race.json", help="Save results here.")
@click.option(
    "--show",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Report these saved results; no race.",
)
@click.option("--chart", type=FILE, help="Draw the leads in this .svg or .png file.")
def main(
    peers: Path,
    setup: bool,
    races: list[tuple[str, str]],
    engines: list[str],
    only: list[str],
    output: Path,
    show: Path | None,
    chart: Path | None,
    **limits: float,
) -> None:
    rules = Rules(engines, [WORKLOADS[name] for name in only], peers, **limits)
    with reported():
        if setup:
            return prepare(races, rules)
        results = json.loads(show.read_bytes()) if show else run(races, rules, output)
        click.echo(tables(results))
        if chart:
            from peers.chart import draw

            draw(results, chart)


def prepare(races: list[tuple[str, str]], rules: Rules) -> None:
    for engine in filter(PACKAGES.__contains__, rules.engines):
        set_up(engine, rules.folder)
        for model, precision in races:
            reply = Race(model, precision, rules).convert(engine)
            click.echo(f"{engine}, {model}, {precision}: {reply.get('reason', 'ready')}")


def run(races: list[tuple[str, str]], rules: Rules, output: Path) -> Record:
    for engine in rules.engines:
        if not python_of(engine, rules.folder).exists():
            raise ValueError(f"{rules.folder} has no {engine}; run --setup, or choose --engines")
    waiting = [Race(model, precision, rules) for model, precision in races]
    for folder in rules.folder, output.parent:
        folder.mkdir(parents=True, exist_ok=True)
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    results = {
        "processor": name[1] if name else platform.machine(),
        "threads": rules.threads,
        "repeats": rules.repeats,
        "races": [],
    }
    for index, race in enumerate(waiting):
        for record in race.run():
            results["races"][index:] = [record]
            output.write_text(json.dumps(results, indent=1) + "\n")
    return results


if __name__ == "__main__":
    main()
