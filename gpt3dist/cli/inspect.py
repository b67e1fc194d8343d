"""`gpt3dist inspect`."""

import dataclasses
import json
from typing import Any

import click

from gpt3dist.cli.flags import model_argument, some_generator_flags
from gpt3dist.cli.reporting import inert
from gpt3dist.runtime.settings import Settings, launched_rank, parse_kv_memory


def _size(ctx: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    try:
        if not isinstance(size := parse_kv_memory(text), float):
            return size
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a size such as 80GiB")


@click.command()
@model_argument
@click.option(
    "--memory",
    metavar="SIZE",
    callback=_size,
    help="What each rank will have, such as 80GiB.  [default: what is free on this host]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@some_generator_flags(
    "revision", "tp", "pp", "device", "dtype", "quantize", "backend", "tokenizer", "lora"
)
def inspect(model: str, memory: int | None, as_json: bool, engine: dict[str, Any]) -> None:
    """Show what a checkpoint is and how it would be split.

    No weights are downloaded or loaded, and no memory is taken.
    """
    if launched_rank():
        return
    tokenizer, lora = engine.pop("tokenizer", None), engine.pop("lora", None)
    revision = engine.pop("revision", None)
    settings = Settings(**engine)

    from gpt3dist.checkpoint.opening import describe  # late, to keep --help quick
    from gpt3dist.cli import survey

    path, checkpoint = describe(model, revision, tokenizer, lora)
    found = survey.estimate_memory(dataclasses.replace(settings, model=path), checkpoint, memory)
    click.echo(json.dumps(found) if as_json else inert(survey.as_text(found)))
