"""Greedy and sampled continuations."""

import hashlib
import secrets
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import partial

from gpt3dist.generation.group import GrowingGroup
from gpt3dist.generation.pages import PagePool
from gpt3dist.generation.records import FinishReason
from gpt3dist.generation.request import Output, Request
from gpt3dist.generation.step import NO_EDITS, RuleList, Step, ints, no_token_error
from gpt3dist.ops.plan import PAGE_TOKENS, relayed

_WORD = 2**64 - 1


def draw_key(stream: int, position: int) -> int:
    """SplitMix64's output number `position`."""
    x = (stream + position * 0x9E3779B97F4A7C15) & _WORD
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _WORD
    return x ^ x >> 31


class Sample:
    """One continuation. Its draws depend on the seed, the prompt, its number and the position."""

    def __init__(self, request: Request, number: int, seed: int) -> None:
        identity = f"{seed} {number} ".encode() + request.prompt.tobytes()
        self.stream = int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())
        self.number, self.output = number, Output(request, number)
        self.tokens, self.pages = ints(), ints()
        self.guesses = ints()  # of the next tokens, which the next step checks
        self.states = [request.recipe.constraint]  # the constraint now, and after each guess
        self.tail = b""
        self.row_ahead = 0  # its output in a step that was queued before its token was known
        self.repeat_odds = 0.5  # how often a repeat in the text has foretold its next token

    def guess(self, token: int) -> bool:
        """False if the constraint rules it out."""
        state = self.states[-1]
        try:
            self.states.append(state and state.advance(token))
        except ValueError:
            return False
        self.guesses.append(token)
        return True


class SampleGroup(GrowingGroup):
    def __init__(self, request: Request, numbers: Sequence[int]) -> None:
        super().__init__(request, len(numbers))
        seed = self.recipe.options.seed
        seed = secrets.randbits(128) if seed is None else seed
        self.samples = [Sample(request, number, seed) for number in numbers]
        self._distinct = self.recipe.options.choices is not None and len(numbers) > 1
        self.rereads_logits = self._distinct
        self._forked, self._first_draw = False, 0

    def _begin(self, step: Step, row: int, last_page: array) -> None:
        first_draw = step.draws.count
        for sample in self.samples:
            sample.pages = last_page[:]
            self._add_draw(step.draws, sample, row, sample.tokens)
        self._await(step, first_draw, [row] * len(self.samples))

    def decode(self, step: Step, pool: PagePool) -> None:
        self._settle_pages(step, pool)
        first_draw, rows = step.draws.count, []
        for sample in self.samples:
            tokens, guesses = sample.tokens, sample.guesses
            position = len(self.prompt) + len(tokens) - 1
            if guesses or position % PAGE_TOKENS == 0:
                self.grow(pool, sample.pages, position + 1 + len(guesses))
            fed = tokens[-1:] + guesses
            rows.append(row := step.add_rows(fed, position, len(fed), self.shared, sample.pages))
            self._add_draw(step.draws, sample, row, tokens)
            for count in range(1, len(fed)):
                self._add_draw(step.draws, sample, row + count, tokens + guesses[:count])
        self._await(step, first_draw, rows)

    def add_draft_row(self, step: Step, pool: PagePool, sample: Sample) -> None:
        """Ask the draft for one more guess, with the noise that the real draw will have."""
        tokens = sample.tokens + sample.guesses
        length = len(self.prompt) + len(tokens)
        self.grow(pool, sample.pages, length)
        row = step.add_rows(tokens[-1:], length - 1, 1, self.shared, sample.pages)
        self._add_draw(step.draws, sample, row, tokens)

    def add_rows_ahead(self, step: Step, pool: PagePool, awaited: Step) -> None:
        length = len(self.samples[0].tokens) + 1  # of each, since none has guessed
        if length >= self.request.budget:
            return
        self._settle_pages(step, pool)
        position = len(self.prompt) + length - 1
        for draw, sample in enumerate(self.samples, self._first_draw):
            self.grow(pool, sample.pages, position + 1)
            fed = ints([relayed(draw)])
            sample.row_ahead = step.add_rows(fed, position, 1, self.shared, sample.pages)

    def ask_ahead(self, step: Step, pool: PagePool) -> None:
        first_draw = step.draws.count
        for sample in self.samples:
            self._add_draw(step.draws, sample, sample.row_ahead, sample.tokens)
        self._await(step, first_draw, [sample.row_ahead for sample in self.samples])

    @property
    def can_guess(self) -> bool:
        """Its pages are its own, and a draw is final."""
        return self._forked and not self._distinct

    def _settle_pages(self, step: Step, pool: PagePool) -> None:
        """Free the pages of finished samples, and give each sample its own end of the prompt."""
        if self._forked and len(self.samples) == self.width:
            return
        self.keep_only(pool, {page for sample in self.samples for page in sample.pages})
        if not self._forked:
            for sample in self.samples[1:]:
                sample.pages = self.fork(step, pool, sample.pages) if sample.pages else ints()
        self._forked, self.width = True, len(self.samples)

    def _add_draw(
        self, rules: RuleList, sample: Sample, row: int, tokens: array, banned: array | None = None
    ) -> None:
        recipe, edits = self.recipe, NO_EDITS
        if recipe.edited:
            state = sample.states[len(tokens) - len(sample.tokens)]
            edits = recipe.edits(rules, self.prompt, tokens, state, banned)
        rules.add(row, draw_key(sample.stream, len(tokens)), recipe.filters(len(tokens)), 0, edits)

    def _await(self, step: Step, first_draw: int, rows: list[int]) -> None:
        self.awaited, self._first_draw = True, first_draw
        if count := self.recipe.top_logprobs:
            for sample, row in zip(self.samples, rows, strict=True):
                step.want_alternatives(range(row, row + 1 + len(sample.guesses)), count)
        step.recorders.append((self, partial(self._record, step, rows)))

    def _record(self, step: Step, rows: list[int]) -> None:
        draw = self._first_draw
        if self._distinct:
            self._keep_choices_distinct(step, draw, rows)
        going = []
        for sample, row in zip(self.samples, rows, strict=True):
            guesses = sample.guesses
            for offset in range(len(guesses) + 1):
                token = step.tokens[draw + offset]
                reason = self._accept(
                    step, sample, token, step.logprobs[draw + offset], row + offset
                )
                # Later rows count only if they were fed the token that the model itself chose.
                if reason or offset == len(guesses) or token != guesses[offset]:
                    break
            draw += len(guesses) + 1
            if guesses or sample.states[0]:
                state = None if reason else sample.states[offset]
                sample.states = [state and state.advance(token)]
                del guesses[:]
            if reason:
                completion = sample.output.finish(sample.tokens, reason)
                self.request.deliver(sample.number, completion, of=self.recipe.options.n)
            else:
                sample.output.update(sample.tokens)
                going.append(sample)
        self.samples, self.finished, self.awaited = going, not going, False

    def _accept(
        self, step: Step, sample: Sample, token: int, logprob: float, row: int
    ) -> FinishReason | None:
        if token < 0:
            raise no_token_error(token)
        recipe = self.recipe
        sample.tokens.append(token)
        sample.output.logprobs.append(logprob)
        if recipe.top_logprobs:
            sample.output.alternatives.append(step.alternatives[row][:])
        if token in recipe.end_ids:
            return "eos"
        if recipe.stops:
            if (tail := recipe.stops.advance(sample.tail, token)) is None:
                return "stop"
            sample.tail = tail
        return "length" if len(sample.tokens) >= self.request.budget else None

    def _keep_choices_distinct(self, step: Step, first_draw: int, rows: list[int]) -> None:
        """No more samples may take a token than there are choices behind it; the rest redraw."""
        taken: dict[bytes, Counter[int]] = {}
        for draw, (sample, row) in enumerate(zip(self.samples, rows, strict=True), first_draw):
            assert sample.states[0] is not None
            capacity = sample.states[0].capacity
            counts = taken.setdefault(sample.tokens.tobytes(), Counter())
            if (token := step.tokens[draw]) >= 0 and counts[token] >= capacity(token):
                rules, full = RuleList(), ints(t for t, n in counts.items() if n >= capacity(t))
                self._add_draw(rules, sample, row, sample.tokens, full)
                tokens, logprobs = step.logits.sample(rules.rules())
                step.tokens[draw], step.logprobs[draw] = int(tokens[0]), float(logprobs[0])
            counts[step.tokens[draw]] += 1
