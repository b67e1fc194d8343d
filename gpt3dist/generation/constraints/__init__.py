"""Limits on what may be generated: a list of choices, a regular expression or a JSON schema."""

from gpt3dist.generation.constraints.compiler import compile_constraint, compile_reply
from gpt3dist.generation.constraints.state import Constraint

__all__ = ["Constraint", "compile_constraint", "compile_reply"]
