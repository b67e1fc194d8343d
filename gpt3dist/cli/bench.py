"""`gpt3dist bench`."""

import dataclasses
import json
from typing import Any

import click

from gpt3dist.bench.workloads import WORKLOADS
from gpt3dist.cli.flags import generator_flags

_ROW = "{:<16}{:>9}{:>10}{:>9}{:>15}"


@click.command()
@generator_flags()
@click.option(
    "--workload",
    "names",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    help="Repeat it for more.  [default: all that fit the model's context]",
)
@click.option(
    "--repeats", type=click.IntRange(1), default=3, show_default=True, help="The best one counts."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each timing.")
def bench(engine: dict[str, Any], names: tuple[str, ...], repeats: int, as_json: bool) -> None:
    """Time typical workloads beside this machine's measured limits.

    The floor is the least time at the measured read bandwidth and arithmetic peak, at one token
    a step. Speculation can beat it.
    """
    from gpt3dist.bench.run import Bench
    from gpt3dist.generator import Generator

    with Generator(**engine) as generator:
        workloads = []
        for workload in map(WORKLOADS.__getitem__, dict.fromkeys(names or WORKLOADS)):
            try:
                workload.check_fits(generator.config.max_positions)
                workloads.append(workload)
            except ValueError as error:
                if names:
                    raise
                click.echo(f"Left out: {error}", err=True)
        timer, settings = Bench(generator), generator.settings
        setup = {"model": engine["model"], "precision": timer.precision}
        setup |= {name: getattr(settings, name) for name in ("backend", "tp", "pp", "threads")}
        if not as_json:
            click.echo(", ".join(f"{name} {value}" for name, value in setup.items()))
            click.echo(
                f"This machine reads {timer.limits.bandwidth / 1e9:,.1f} GB/s "
                f"and peaks at {timer.limits.peak / 1e9:,.0f} Gop/s.\n"
            )
            click.echo(_ROW.format("workload", "seconds", "tokens/s", "floor", "floor's speed"))
        for workload in workloads:
            for stream in (False, True) if workload.name == "decode" else (False,):
                timing = timer.time(workload, repeats, stream)
                row = _ROW.format(
                    workload.name + (" (stream)" if stream else ""),
                    f"{timing.seconds:.3f}",
                    f"{timing.tokens_per_second:,.0f}",
                    f"{timing.floor:.3f}",
                    f"{timing.share:.0%}",
                )
                record = setup | dataclasses.asdict(timer.limits) | dataclasses.asdict(timing)
                click.echo(json.dumps(record) if as_json else row)
