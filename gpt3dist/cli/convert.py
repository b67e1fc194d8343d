"""`gpt3dist convert`."""

from typing import Any

import click

from gpt3dist import checkpoint
from gpt3dist.cli.flags import model_argument, some_generator_flags
from gpt3dist.cli.reporting import note
from gpt3dist.runtime.settings import launched_rank


@click.command()
@model_argument
@click.argument("out")
@click.option(
    "--to",
    type=click.Choice(["hf", "megatron", "modelscope"]),
    default="hf",
    show_default=True,
    help="The format to write.",
)
@click.option(
    "--tp", type=click.IntRange(1), default=1, help="Shards to write (megatron and modelscope)."
)
@some_generator_flags("revision", "dtype", "quantize", "lora", "tokenizer")
def convert(model: str, out: str, to: str, tp: int, engine: dict[str, Any]) -> None:
    """Export a model in another format.

    OUT must be a new or empty folder. It is written completely or not at all.
    """
    if launched_rank():
        return
    checkpoint.convert(model, out, to=to, tp=tp, **engine)
    note(f"wrote {out}")
