"""From a request's options to a constraint, remembering the last few."""

import json
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpt3dist.generation.constraints.choices import compile_choices
from gpt3dist.generation.constraints.state import Constraint
from gpt3dist.text import Tokenizer

_KEPT = 8  # constraints for each tokenizer


class _Key(NamedTuple):
    """Compared, never hashed: comparing skips a field that is the same object, and stops at the
    first difference, so a million choices cost nothing to look up again."""

    option: str
    vocab_size: int
    end_ids: tuple[int, ...]
    source: Any


_recent: weakref.WeakKeyDictionary[Tokenizer, list[tuple[_Key, Constraint]]]
_recent = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def compile_constraint(
    tokenizer: Tokenizer,
    vocab_size: int,
    end_ids: Sequence[int],
    *,
    choices: Sequence[str] | None = None,
    regex: str | None = None,
    json_schema: Mapping[str, Any] | str | None = None,
) -> Constraint:
    """The first state of the one option that is given. `vocab_size` is the model's."""
    options = {"choices": choices, "regex": regex, "json_schema": json_schema}
    given = [option for option, value in options.items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            f"Give one of choices, regex and json_schema, not {' and '.join(given) or 'none'}"
        )
    option = given[0]
    if len(end_ids) == 0:
        raise ValueError(
            f"{option} needs an end token to finish on, and there is none; pass stop_token_ids"
        )
    if not all(0 <= token < vocab_size for token in end_ids):
        raise ValueError(f"{option} needs end tokens below {vocab_size}, not {list(end_ids)}")
    key = _Key(option, vocab_size, tuple(end_ids), _frozen(option, options[option]))

    with _lock:
        recent = _recent.setdefault(tokenizer, [])
        for place, (known, constraint) in enumerate(recent):
            if known == key:
                del recent[place]
                recent.insert(0, (key, constraint))
                return constraint
    if option == "choices":
        constraint = compile_choices(tokenizer, vocab_size, key.end_ids, key.source)
    else:
        from gpt3dist.generation.constraints.grammar import compile_grammar  # loads llguidance

        constraint = compile_grammar(tokenizer, vocab_size, key.end_ids, option, key.source)
    with _lock:
        recent[:] = [(key, constraint), *recent][:_KEPT]
    return constraint


def _frozen(option: str, value: Any) -> tuple[str, ...] | str:
    """The option in a form that its owner cannot change afterwards."""
    if option == "choices":
        if isinstance(value, str | bytes) or not isinstance(value, Sequence):
            raise TypeError(f"choices must be a list of strings, not {type(value).__name__}")
        return tuple(value)
    if isinstance(value, str):
        return value
    if option == "regex":
        raise TypeError(f"regex must be a string, not {type(value).__name__}")
    if not isinstance(value, Mapping):
        raise TypeError(f"json_schema must be a dict or JSON text, not {type(value).__name__}")
    try:
        return json.dumps(dict(value), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema cannot be written as JSON: {error}") from error
