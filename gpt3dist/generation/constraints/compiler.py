"""From a request's options to a constraint, which is compiled once and kept."""

import json
import random
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gpt3dist.errors import Argument, ArgumentError, ArgumentTypeError
from gpt3dist.generation.constraints.catalogue import Catalogue, freeze_choices
from gpt3dist.generation.constraints.choices import compile_choices
from gpt3dist.generation.constraints.state import Constraint
from gpt3dist.text import Tokenizer
from gpt3dist.text.markers import ReplyFormat

CACHE_BYTES = 256 * 2**20  # for each tokenizer
_ALWAYS_KEPT = 8  # the latest constraints, whatever their size
_STRING_BYTES = 57  # of an empty str and a tuple's pointer to it


class _Cache:
    """Past CACHE_BYTES it drops entries at random: rows that cycle through too many constraints
    then still find most of them, where dropping the least recently used would find none."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Constraint, int]] = {}
        self._bytes, self._random = 0, random.Random(0)
        # Searched by comparing, which skips a source that is the same object. So a million
        # choices cost nothing to look up again, where hashing them would.
        self._latest: deque[tuple[Hashable, Constraint]] = deque(maxlen=_ALWAYS_KEPT)

    def get(self, key: Hashable) -> Constraint | None:
        for place, (known, constraint) in enumerate(self._latest):
            if known == key:
                del self._latest[place]
                self._latest.appendleft((key, constraint))
                return constraint
        if entry := self._entries.get(key):
            self._latest.appendleft((key, entry[0]))
        return entry[0] if entry else None

    def put(self, key: Hashable, constraint: Constraint, size: int) -> None:
        self._latest.appendleft((key, constraint))
        if size > CACHE_BYTES or key in self._entries:
            return
        if self._bytes + size > CACHE_BYTES:  # a sixteenth more, so that listing the keys is rare
            keys = self._random.sample([*self._entries], len(self._entries))
            while keys and self._bytes + size > CACHE_BYTES * 15 // 16:
                self._bytes -= self._entries.pop(keys.pop())[1]
        self._entries[key] = constraint, size
        self._bytes += size


_caches: weakref.WeakKeyDictionary[Tokenizer, _Cache] = weakref.WeakKeyDictionary()
_cache_without_tokenizer = _Cache()
_lock = threading.Lock()


def compile_constraint(
    tokenizer: Tokenizer | None,
    vocab_size: int,
    end_ids: Sequence[int],
    *,
    choices: Sequence[Any] | Catalogue | None = None,
    regex: str | None = None,
    json_schema: Mapping[str, Any] | str | None = None,
) -> Constraint:
    """The first state of the one option that is given. `vocab_size` is the model's.

    Only choices that are all token ids can do without the tokenizer.
    """
    options = {"choices": choices, "regex": regex, "json_schema": json_schema}
    given = [option for option, value in options.items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            f"Give one of choices, regex and json_schema, not {' and '.join(given) or 'none'}"
        )
    option, ends = Argument(given[0]), tuple(end_ids)
    if not ends:
        remedy = " needs an end token to finish on, and there is none; pass "
        raise ArgumentError(option, remedy, Argument("stop_token_ids"))
    if not all(0 <= token < vocab_size for token in ends):
        raise ArgumentError(option, f" needs end tokens below {vocab_size}, not {list(ends)}")
    source = _frozen(option, options[option])
    key = option, vocab_size, ends, source

    target = tokenizer and weakref.ref(tokenizer), vocab_size, ends  # its cache must not keep it
    if isinstance(source, Catalogue) and source.compiled and source.compiled[0] == target:
        return source.compiled[1]
    with _lock:
        cache = _caches.setdefault(tokenizer, _Cache()) if tokenizer else _cache_without_tokenizer
        try:
            constraint = cache.get(key)
        except TypeError:  # strings are followed by id lists, which cannot be hashed
            source = Catalogue(source)
            constraint = cache.get(key := (option, vocab_size, ends, source))
    if constraint:
        return _pinned(source, target, constraint)
    if isinstance(source, str):
        from gpt3dist.generation.constraints.grammar import compile_grammar  # loads llguidance

        assert tokenizer is not None
        constraint, size = compile_grammar(tokenizer, vocab_size, ends, option, source), len(source)
    else:
        catalogue = source if isinstance(source, Catalogue) else Catalogue(source)
        constraint, texts = compile_choices(tokenizer, vocab_size, ends, catalogue), catalogue.texts
        size = sum(map(len, texts)) + _STRING_BYTES * len(texts) + catalogue.tokens.nbytes
    with _lock:
        cache.put(key, constraint, size + constraint.nbytes)
    return _pinned(source, target, constraint)


def _pinned(source: Any, target: Hashable, constraint: Constraint) -> Constraint:
    if isinstance(source, Catalogue) and not source.compiled:
        source.compiled = target, constraint
    return constraint


def compile_reply(
    tokenizer: Tokenizer, vocab_size: int, end_ids: Sequence[int], format: ReplyFormat
) -> Constraint:
    """The first state of a reply that has tools, or a schema that applies after its reasoning."""
    from gpt3dist.generation.constraints.grammar import compile_grammar  # loads llguidance

    option, ends = Argument("tools" if format.tools else "json_schema"), tuple(end_ids)
    if not ends:
        raise ArgumentError(option, " needs an end token to finish on, and there is none")
    key = option, vocab_size, ends, format
    with _lock:
        cache = _caches.setdefault(tokenizer, _Cache())
        if constraint := cache.get(key):
            return constraint
    constraint = compile_grammar(tokenizer, vocab_size, ends, option, format)
    with _lock:
        cache.put(key, constraint, constraint.nbytes)
    return constraint


def _frozen(option: Argument, value: Any) -> Catalogue | tuple[Any, ...] | str:
    """The option in a form that its owner cannot change afterwards."""
    kind = type(value).__name__
    if option == "choices":
        return freeze_choices(value)
    if isinstance(value, str):
        return value
    if option == "regex":
        raise ArgumentTypeError(option, f" must be a string, not {kind}")
    if not isinstance(value, Mapping):
        raise ArgumentTypeError(option, f" must be a dict or JSON text, not {kind}")
    try:
        return json.dumps(dict(value), allow_nan=False)
    except RecursionError:
        raise ArgumentError(option, " is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise ArgumentError(option, f" cannot be written as JSON: {error}") from error
