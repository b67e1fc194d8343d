"""`gpt3dist batch`."""

import sys
from typing import Any

import click

from gpt3dist.cli.flags import generator_flags, option_flags
from gpt3dist.cli.reporting import note
from gpt3dist.jobs import run_job
from gpt3dist.jobs.source import FORMATS


@click.command()
@click.argument("input")
@click.option("-o", "--output", required=True, metavar="FILE", help="JSON Lines, in input order.")
@click.option("--dp", type=int, default=1, help="Replicas, each with its own --tp and --pp.")
@click.option("--format", type=click.Choice(FORMATS), default="auto", help="How to read INPUT.")
@click.option("--overwrite", is_flag=True, help="Replace the output instead of resuming it.")
@click.option("--progress/--no-progress", default=True, help="Show a bar on stderr.")
@generator_flags()
@option_flags
def batch(
    input: str, output: str, engine: dict[str, Any], options: dict[str, Any], **job: Any
) -> None:
    """Run a file of prompts as a job that can be resumed.

    INPUT is JSON Lines ({"id": ..., "prompt": ..., "options": {...}}) or text with one prompt a
    line. Running the same command again resumes it, also with another --tp, --pp or --dp.

    Exits with 0 if every row succeeded, 1 if some failed, and 2 if the job could not run.
    """
    if "-" in (input, output):
        raise ValueError("a job needs files in order to resume; for pipes, use `generate --json`")
    summary = run_job(input, output, **job, **engine, **options)
    parts = [f"{summary.rows - summary.failed:,} succeeded", f"{summary.failed:,} failed"]
    if summary.resumed:
        parts.append(f"{summary.resumed:,} were already done")
    speed = f"{summary.tokens / summary.seconds:,.1f} tokens/s"
    work = f"; {summary.tokens:,} tokens in {summary.seconds:.1f} s, {speed}"
    note(f"{output} has {summary.rows:,} rows: {', '.join(parts)}{work if summary.tokens else ''}")
    sys.exit(1 if summary.failed else 0)
