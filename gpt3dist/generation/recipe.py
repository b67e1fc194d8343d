"""Options bound to one model: what ends a sequence, and which tokens it may take."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpt3dist.generation.constraints import Constraint, compile_constraint
from gpt3dist.generation.options import CONSTRAINTS, Options
from gpt3dist.generation.step import NO_EDITS, Edits, Filters, RuleList, ints
from gpt3dist.generation.stopping import StopStrings
from gpt3dist.text import Tokenizer


@dataclass(frozen=True)
class ModelFacts:
    vocab_size: int
    max_positions: int
    eos_ids: tuple[int, ...]
    bos_id: int | None
    defaults: Mapping[str, Any]
    tokenizer: Tokenizer | None

    def need_tokenizer(self, subject: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(
                f"{subject} needs a tokenizer, and this checkpoint has none: pass one with "
                "--tokenizer FOLDER_OR_NAME (tokenizer= in Python), or use token ids"
            )
        return self.tokenizer


def repeats(history: array, length: int) -> Iterator[int]:
    """The index after each earlier occurrence of the last `length` tokens, latest first."""
    if length >= len(history):
        return
    data, size = history.tobytes(), history.itemsize
    tail, end = data[len(data) - length * size :], len(data) - size
    while end >= 0 and (start := data.rfind(tail, 0, end)) >= 0:
        if start % size == 0:
            yield start // size + length
        end = start + len(tail) - 1


class Recipe:
    """Shared by all the prompts of a call."""

    def __init__(self, options: Options, facts: ModelFacts) -> None:
        self.options, self.facts = options, facts
        for token in options.stop_token_ids:
            if token >= facts.vocab_size:
                raise ValueError(
                    f"stop_token_ids holds {token}, but the vocabulary has {facts.vocab_size} ids"
                )
        eos_ids = () if options.ignore_eos else facts.eos_ids
        self.end_ids = dict.fromkeys((*eos_ids, *options.stop_token_ids))
        self.top_logprobs = min(options.top_logprobs, facts.vocab_size)
        self.stops = self._stop_strings()
        self.constraint = self._constraint()
        self.max_new_tokens = options.max_new_tokens
        if self.constraint and options.choices:  # no KV memory is set aside for more
            self.max_new_tokens = min(self.max_new_tokens, self.constraint.longest)
        self._colon, self._newline = None, ints()
        if options.prevent_newline_after_colon:
            tokenizer = facts.need_tokenizer("prevent_newline_after_colon")
            colon, newline = tokenizer.encode_continuations([":", "\n"])
            self._colon, self._newline = colon[0] if colon else None, ints(newline[:1])
        top_k = min(options.top_k, facts.vocab_size)
        self._filters = options.temperature, top_k, options.top_p, options.min_p
        self.edited = bool(
            self.constraint
            or self._newline
            or options.repetition_penalty != 1
            or options.no_repeat_ngram_size
            or options.min_new_tokens
        )

    def filters(self, generated: int) -> Filters:
        options = self.options
        if options.top_p_decay == 1:
            return self._filters
        top_p = options.top_p * options.top_p_decay**generated
        top_p = min(max(top_p, options.top_p_bound), options.top_p)
        return options.temperature, self._filters[1], top_p, options.min_p

    def edits(
        self,
        rules: RuleList,
        prompt: array,
        generated: array,
        constraint: Constraint | None,
        also_banned: array | None = None,
    ) -> Edits:
        """For the token after `generated`."""
        if not self.edited:
            return NO_EDITS
        options, history, banned = self.options, prompt + generated, ints(also_banned or ())
        if len(generated) < options.min_new_tokens:
            banned.extend(self.end_ids)
        if size := options.no_repeat_ngram_size:
            banned.extend(history[index] for index in repeats(history, size - 1))
        if history[-1] == self._colon:
            banned += self._newline
        seen = rules.add_ids(history) if options.repetition_penalty != 1 else (0, 0)
        mask, allowed = -1, (0, 0)
        if constraint and (ids := constraint.allowed()) is not None:
            allowed = rules.add_ids(ids)
        elif constraint and (bits := constraint.mask()) is not None:
            mask = rules.add_mask(bits)
        return options.repetition_penalty, mask, *seen, *rules.add_ids(banned), *allowed

    def _stop_strings(self) -> StopStrings | None:
        options = self.options
        line_ends = ["\n\n"] if options.stop_on_double_eol else ["\n"] * options.stop_on_eol
        texts = [*options.stop, *line_ends]
        return StopStrings(texts, self.facts.need_tokenizer("a stop string")) if texts else None

    def _constraint(self) -> Constraint | None:
        given = {
            name: value
            for name in CONSTRAINTS
            if (value := getattr(self.options, name)) is not None
        }
        if not given:
            return None
        tokenizer = self.facts.need_tokenizer(next(iter(given)))
        constraint = compile_constraint(tokenizer, self.facts.vocab_size, [*self.end_ids], **given)
        if "choices" in given and not self.options.beam_width and self.options.n > constraint.count:
            raise ValueError(
                f"n ({self.options.n}) cannot exceed the {constraint.count} distinct choices, "
                "since each is returned at most once"
            )
        return constraint
