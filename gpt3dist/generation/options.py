"""Generation options: one table that checks them and describes them to the command line."""

import difflib
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from gpt3dist.arguments import FLAG, Kind, instance, integer, number, require, several, shown
from gpt3dist.text.tokenizer import utf8

MAX_WIDTH = 1024  # beams or samples of one prompt
MAX_TOP_LOGPROBS = 100
MAX_STOPS, MAX_STOP_CHARACTERS, MAX_STOP_TOKENS = 64, 1024, 256

Use = Literal["sampling", "beams", "both"]


def _stop_string(name: str, value: Any) -> str:
    require(isinstance(value, str), TypeError, name, "strings", value)
    wanted = f"strings of 1 to {MAX_STOP_CHARACTERS} characters"
    require(0 < len(value) <= MAX_STOP_CHARACTERS, ValueError, name, wanted, value)
    utf8(value, name)
    return value


def _choices(name: str, value: Any) -> tuple[str, ...]:
    """The entries are checked when they are compiled. A tuple stays the same object."""
    listed = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    require(listed, TypeError, name, "a list of strings", value)
    return tuple(value)


def _early_stopping(name: str, value: Any) -> bool | str:
    known = isinstance(value, bool) or (isinstance(value, str) and value == "never")
    require(known, ValueError, name, 'False, True or "never"', value)
    return value


def _option(default: Any, kind: Kind, use: Use, help: str) -> Any:
    return field(default=default, metadata={"kind": kind, "use": use, "help": help})


@dataclass(frozen=True, slots=True)
class Options:
    """A field's metadata holds its `kind`, its `use` and its `help`."""

    max_new_tokens: int = _option(64, integer(1), "both", "Most tokens to generate.")
    min_new_tokens: int = _option(0, integer(0), "both", "No end token before this many.")
    ignore_eos: bool = _option(False, FLAG, "both", "Go on past the model's end tokens.")
    n: int = _option(1, integer(1, MAX_WIDTH), "both", "Results for each prompt.")

    temperature: float = _option(1.0, number(0, 1e6), "sampling", "0 is greedy.")
    top_k: int = _option(0, integer(0), "sampling", "Keep the k likeliest tokens; 0 keeps all.")
    top_p: float = _option(
        1.0, number(0, 1, above=True), "sampling", "Keep the likeliest tokens up to this mass."
    )
    min_p: float = _option(
        0.0, number(0, 1), "sampling", "Drop tokens below this share of the best one's chance."
    )
    top_p_decay: float = _option(
        1.0, number(0, 1, above=True), "sampling", "Multiply top-p by this after each token."
    )
    top_p_bound: float = _option(0.0, number(0, 1), "sampling", "Lowest top-p after decay.")
    seed: int | None = _option(None, integer(-(2**128), 2**128), "both", "Makes draws repeatable.")

    beam_width: int | None = _option(
        None, integer(1, MAX_WIDTH), "beams", "Search with this many beams instead of sampling."
    )
    length_penalty: float = _option(
        1.0, number(-50, 50), "beams", "A score is the log-probability / length ** this."
    )
    early_stopping: bool | str = _option(
        False, Kind(str, _early_stopping), "beams", "When the search ends: false, true or never."
    )

    stop: tuple[str, ...] = _option(
        (), several(Kind(str, _stop_string), MAX_STOPS), "both", "End at this text."
    )
    stop_token_ids: tuple[int, ...] = _option(
        (), several(integer(0), MAX_STOP_TOKENS), "both", "A further end token."
    )
    stop_on_eol: bool = _option(False, FLAG, "both", "End at a newline.")
    stop_on_double_eol: bool = _option(False, FLAG, "both", "End at an empty line.")
    repetition_penalty: float = _option(
        1.0, number(1e-6, 1e6), "both", "Above 1, discourages tokens that have appeared."
    )
    no_repeat_ngram_size: int = _option(0, integer(0), "both", "Never repeat this many tokens.")
    prevent_newline_after_colon: bool = _option(
        False, FLAG, "both", "Never put a newline token right after a colon token."
    )
    logprobs: bool = _option(False, FLAG, "both", "Return each token's log-probability.")
    top_logprobs: int = _option(
        0, integer(0, MAX_TOP_LOGPROBS), "both", "Return this many alternatives for each token."
    )
    choices: tuple[str, ...] | None = _option(
        None, Kind(str, _choices, repeated=True), "both", "An allowed output."
    )
    regex: str | None = _option(None, instance(str, "a string"), "both", "Match this pattern.")
    json_schema: Mapping[str, Any] | str | None = _option(
        None, instance(str, "a dict or JSON text", Mapping), "both", "Follow this JSON schema."
    )
    chat: bool = _option(False, FLAG, "both", "Apply the model's chat template.")


OPTIONS = {option.name: option.metadata for option in fields(Options)}
SCORE_OPTIONS = ("top_logprobs", "chat")
CONSTRAINTS = ("choices", "regex", "json_schema")


def check_scoring(names: Iterable[str], spelled: Callable[[str], str] = str) -> None:
    for name in names:
        if name not in SCORE_OPTIONS:
            raise ValueError(f"{spelled(name)} does not apply to {spelled('score')}")


def check_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Each option by itself, which needs no model. None means left out."""
    for name in given:
        if name not in OPTIONS:
            close = difflib.get_close_matches(str(name), OPTIONS, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise TypeError(f"unknown option {shown(name)}{hint}")
    return {k: OPTIONS[k]["kind"].check(k, v) for k, v in given.items() if v is not None}


def make_options(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
    """`defaults` are the checkpoint's settings, which apply where they fit the request."""
    checked = check_options(given)
    unused = "sampling" if "beam_width" in checked else "beams"
    for name, value in checked.items():
        if OPTIONS[name]["use"] == unused and (name, value) != ("temperature", 0):
            reason = "does not apply to beam search" if unused == "sampling" else "needs beam_width"
            raise ValueError(f"{name} {reason}")
    inherited = {
        name: value
        for name, value in defaults.items()
        if name not in checked and OPTIONS[name]["use"] != unused
    }
    if not inherited.get("temperature", 1) and checked.keys() & {"top_k", "top_p", "min_p"}:
        del inherited["temperature"]  # a filter asks for sampling, even from a greedy checkpoint
    if "choices" in checked and "max_new_tokens" not in checked:
        inherited["max_new_tokens"] = sys.maxsize  # a default must not cut a choice short
    try:
        options = Options(**check_options(inherited), **checked)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the checkpoint's generation settings: {error}; pass your own") from None
    if options.beam_width and options.n > options.beam_width:
        raise ValueError(f"n ({options.n}) cannot exceed beam_width ({options.beam_width})")
    if checked.get("min_new_tokens", 0) > options.max_new_tokens:
        raise ValueError(
            f"min_new_tokens ({options.min_new_tokens}) cannot exceed max_new_tokens "
            f"({options.max_new_tokens})"
        )
    return options
