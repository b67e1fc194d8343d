"""`python -m gpt3dist`."""

from gpt3dist.cli import main

main(prog_name="gpt3dist")
