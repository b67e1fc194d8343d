"""One step being put together, and the choices that come back from it."""

import struct
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np

from gpt3dist.errors import EngineError
from gpt3dist.generation.records import Alternatives
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.selection import (
    NEUTRAL_RULE,
    NONE_LEFT,
    RULE,
    Candidates,
    Drawn,
    Heirs,
    Logits,
    QueuedLogits,
    Rules,
)

Filters = tuple[float, int, float, float]  # temperature, top-k, top-p and min-p
Edits = tuple[Any, ...]  # the fields of a RULE from `penalty` on, flattened
NO_FILTERS: Filters = (0, 0, 1, 0)
NO_EDITS: Edits = (1, -1, 0, 0, 0, 0, 0, 0)

_pack_rule = struct.Struct("=Qififfffi6i").pack


def ints(values: Any = ()) -> array:
    return array("i", values)


def no_token_error(token: int) -> Exception:
    if token == NONE_LEFT:
        return ValueError("the constraint, bans and min_new_tokens together leave no next token")
    return EngineError(
        "the model's logits are not finite: its weights hold a NaN or an infinity, "
        "or it overflows float16"
    )


class RuleList:
    def __init__(self) -> None:
        self.count = 0
        self._records, self._ids = bytearray(), ints()
        self._masks: list[np.ndarray] = []

    def add(self, row: int, key: int, filters: Filters, score: float, edits: Edits) -> None:
        self._records += _pack_rule(key, row, *filters, score, *edits)
        self.count += 1

    def add_ids(self, ids: array | np.ndarray) -> tuple[int, int]:
        start = len(self._ids)
        self._ids.frombytes(ids.tobytes())
        return start, len(self._ids)

    def add_mask(self, mask: np.ndarray) -> int:
        self._masks.append(mask)
        return len(self._masks) - 1

    def rules(self) -> Rules:
        rules = Rules(np.frombuffer(self._records, RULE), np.frombuffer(self._ids, np.int32))
        return rules._replace(masks=np.stack(self._masks)) if self._masks else rules


class Step:
    """Groups add rows and rules, then read their part of the results in `record` callbacks."""

    logits: Logits
    tokens: list[int]  # one for each draw
    logprobs: list[float]
    candidates: list[list[Any]]  # the fields of Candidates
    alternatives: dict[int, Alternatives]  # by row

    def __init__(self) -> None:
        self.rows = 0
        self.outputs, self.copies = ints(), ints()
        self.draws, self.beams = RuleList(), RuleList()
        self.recorders: deque[tuple[Any, Callable[[], None]]] = deque()
        self._tokens, self._positions, self._tables, self._pages = ints(), ints(), ints(), ints()
        self._sizes, self._counts, self._wanted = ints(), ints(), 0
        self._heirs: list[Heirs] = []
        self._heir_words = 0
        self._alternative_counts: dict[int, int] = {}

    def add_rows(self, tokens: array, position: int, outputs: int, *table: array) -> int:
        """A sequence's next tokens, the last `outputs` with logits. Returns their first index."""
        count, first_output = len(tokens), len(self.outputs)
        self._tokens += tokens
        self.rows += count
        if count == outputs == 1:
            self._positions.append(position)
            self._tables.append(len(self._pages))
            self.outputs.append(self.rows - 1)
        else:
            self._positions.extend(range(position, position + count))
            self._tables += ints([len(self._pages)]) * count
            self.outputs.extend(range(self.rows - outputs, self.rows))
        for pages in table:
            self._pages += pages
        return first_output

    def want_best(self, beams: int, count: int) -> tuple[int, slice]:
        """Ask for the best continuations of the last `beams` rules.

        Returns the number of their group, and where they will be among the candidates.
        """
        self._sizes.append(beams)
        self._counts.append(count)
        self._wanted += count
        return len(self._sizes) - 1, slice(self._wanted - count, self._wanted)

    def want_alternatives(self, rows: Iterable[int], count: int) -> None:
        if count:
            self._alternative_counts.update(dict.fromkeys(rows, count))

    def plan(self, draft: bool = False) -> Plan:
        rows = self._tokens, self._positions, self._tables
        return Plan.build(*rows, self.outputs, self._pages, self.copies, draft)

    def relay(self, heirs: Heirs) -> int:
        """Once all draws are asked for. Returns the number of the heirs' first word."""
        self._heirs.append(heirs)
        self._heir_words += heirs.words
        return self.draws.count + self._heir_words - heirs.words

    def select(self, logits: Logits, meanwhile: Callable[[], None] | None = None) -> None:
        """`meanwhile` runs while the choices are on their way, and may overwrite the logits."""
        self.logits, wanted = logits, self._alternative_counts
        queue = cast(QueuedLogits, logits) if meanwhile else _Unqueued(logits)
        drawn = ranked = likeliest = None
        if self.draws.count:
            drawn = queue.queue_sample(self.draws.rules())
        if self.beams.count:
            sizes, counts = np.array(self._sizes), np.array(self._counts)
            ranked = queue.queue_best(self.beams.rules(), sizes, counts, self._heirs)
        if wanted:
            records = np.repeat(NEUTRAL_RULE, len(wanted))
            records["row"] = list(wanted)
            counts = np.array([*wanted.values()], np.int32)
            likeliest = queue.queue_best(Rules(records), np.ones_like(counts), counts, ())
        if meanwhile:
            meanwhile()
        if drawn:
            tokens, logprobs = drawn()
            self.tokens, self.logprobs = tokens.tolist(), logprobs.tolist()
        if ranked:
            self.candidates = [field.tolist() for field in ranked()]
        if likeliest:
            found = likeliest()
            pairs = zip(found.tokens.tolist(), found.logprobs.tolist(), strict=True)
            self.alternatives = {row: list(islice(pairs, count)) for row, count in wanted.items()}


class _Unqueued:
    """Chooses when the result is asked for."""

    def __init__(self, logits: Logits) -> None:
        self._logits = logits

    def queue_sample(self, rules: Rules) -> Callable[[], Drawn]:
        return partial(self._logits.sample, rules)

    def queue_best(
        self, rules: Rules, sizes: np.ndarray, counts: np.ndarray, heirs: Sequence[Heirs]
    ) -> Callable[[], Candidates]:
        return partial(self._logits.best, rules, sizes, counts)
