"""Beam search. The back end ranks the candidates; Python sees only those that survive."""

from array import array
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from gpt3dist.generation.constraints import Constraint
from gpt3dist.generation.group import GrowingGroup
from gpt3dist.generation.hypotheses import BeamHypotheses
from gpt3dist.generation.pages import PagePool
from gpt3dist.generation.records import FinishReason
from gpt3dist.generation.request import Output, Request
from gpt3dist.generation.step import NO_FILTERS, Step, ints, no_token_error
from gpt3dist.ops.plan import PAGE_TOKENS, relayed
from gpt3dist.ops.selection import NONE_LEFT, NOT_FINITE, Heirs


@dataclass(slots=True)
class _Beam:
    parent: int  # its place among the beams of the step before
    tokens: array
    score: float  # summed log-probability
    trail: list[tuple[float, Any]]  # each token's log-probability and alternatives, if wanted
    pages: array
    constraint: Constraint | None
    tail: bytes
    row: int = 0  # its output in the awaited step


class BeamGroup(GrowingGroup):
    def __init__(self, request: Request, cheap_rows: int) -> None:
        """A step of `cheap_rows` costs little more than a step of one."""
        options = request.recipe.options
        assert options.beam_width is not None
        super().__init__(request, options.beam_width)
        # Under a constraint, beams that the length limit cuts short rank after all whole ones.
        self._hypotheses, self._cut_short = (
            BeamHypotheses[tuple[_Beam, FinishReason]](
                self.width, options.length_penalty, options.early_stopping, request.budget
            )
            for _ in range(2)
        )
        # Enough that the beam stays full even if each beam's every end token is among the best.
        self._candidates = max(2, 1 + len(self.recipe.end_ids)) * self.width
        self._beams: list[_Beam] = []
        self._output = Output(request)
        # Scores only fall, so in the last step of a wide search for few results, the leading beams
        # go first and usually rule out the rest. Under a constraint the score does not rank alone.
        leaders = max(cheap_rows, self.width // 4)
        pays = 4 * options.n <= leaders <= self.width // 2 and not self.recipe.constraint
        self._leaders = leaders if pays else self.width
        self._trailing: list[_Beam] = []
        self._group = 0  # its number among the awaited step's searches
        self._slots: list[tuple[int, int]] = []  # the row and last page of each beam to come
        self.pages_ahead = self.width  # no parent can be freed before its children are known

    def _begin(self, step: Step, row: int, last_page: array) -> None:
        self._beams = [_Beam(0, ints(), 0.0, [], last_page, self.recipe.constraint, b"", row)]
        self._ask(step)

    def decode(self, step: Step, pool: PagePool) -> None:
        beams, position = self._beams, len(self.prompt) + len(self._beams[0].tokens) - 1
        self._free_the_fallen(pool)
        previous = None
        for beam in beams:
            # The first child continues its parent's last page.
            if position % PAGE_TOKENS == 0 or beam.parent == previous:
                beam.pages = self._own_table(step, pool, beam.pages, position)
            previous = beam.parent
            beam.row = step.add_rows(beam.tokens[-1:], position, 1, self.shared, beam.pages)
        self._ask(step)

    def add_rows_ahead(self, step: Step, pool: PagePool, awaited: Step) -> None:
        """Which beams go on is not known, so the device fills in their tokens and pages."""
        beams, budget = self._beams, self.request.budget
        length = len(beams[0].tokens) + 1
        if length >= budget:
            return
        tables = np.array([beam.pages for beam in beams], np.int32)
        # Pages that all share are named outright, for attention to read them once.
        agreed = int((tables == tables[0]).all(0).cumprod().sum())
        slots = self._leaders if length + 1 == budget else self.width
        end_ids = np.array([*self.recipe.end_ids], np.int32)
        heirs = Heirs(self._group, slots, end_ids, tables[:, agreed:])
        first, each = awaited.relay(heirs), heirs.words // slots
        common, position = beams[0].pages[:agreed], len(self.prompt) + length - 1
        for at in range(first, first + heirs.words, each):
            words = ints(map(relayed, range(at, at + each)))
            pages = self._own_table(step, pool, common + words[1:], position)
            row = step.add_rows(words[:1], position, 1, self.shared, pages)
            self._slots.append((row, pages[-1]))

    def ask_ahead(self, step: Step, pool: PagePool) -> None:
        self._free_the_fallen(pool)
        if self._slots:
            self._slots = []
            self._ask(step)

    def _free_the_fallen(self, pool: PagePool) -> None:
        self.keep_only(pool, set().union(*(beam.pages for beam in self._beams + self._trailing)))

    def _own_table(self, step: Step, pool: PagePool, pages: array, position: int) -> array:
        """A parent's table, with a page of the child's own to hold `position`."""
        if position % PAGE_TOKENS:
            return self.fork(step, pool, pages)
        return pages + ints([self.allocate(pool)])

    def _ask(self, step: Step) -> None:
        rules, edits, beams = step.beams, self.recipe.edits, self._beams
        for beam in beams:
            edited = edits(rules, self.prompt, beam.tokens, beam.constraint)
            rules.add(beam.row, 0, NO_FILTERS, beam.score, edited)
        self._group, places = step.want_best(len(beams), self._candidates)
        step.want_alternatives((beam.row for beam in beams), self.recipe.top_logprobs)
        step.recorders.append((self, partial(self._record, step, places)))
        self.awaited = True

    def _record(self, step: Step, places: slice) -> None:
        self.awaited = False
        length = len(self._beams[0].tokens) + 1
        running = self._select(step, places, length)
        if self._trailing:
            running, self._trailing = self._still_able(self._trailing, length), []
        elif running and self._hypotheses.is_done(running[0].score, length):
            running = []
        elif length + 1 == self.request.budget:
            running, self._trailing = running[: self._leaders], running[self._leaders :]
        if not running:
            self._finish()
            return
        full_pages = (len(self.prompt) + length - 1) // PAGE_TOKENS - len(self.shared)
        for beam, (row, page) in zip(running, self._slots, strict=False):
            beam.row, beam.pages = row, beam.pages[:full_pages] + ints([page])
        # Siblings side by side share pages, which attention then reads once.
        self._beams = sorted(running, key=attrgetter("parent"))
        if self.request.on_chunk:
            self._stream()

    def _still_able(self, beams: list[_Beam], length: int) -> list[_Beam]:
        """Those that would be among the results if they ended at `length` with their score."""
        kept, n = self._hypotheses, self.recipe.options.n
        if len(kept) < n:
            return beams
        bar, _ = kept.best(n)[-1]
        return [beam for beam in beams if kept.score(beam.score, length) > bar]

    def _select(self, step: Step, places: slice, length: int) -> list[_Beam]:
        """The beams that go on, best first. One that ends counts only if it is within the width."""
        recipe, beams, width = self.recipe, self._beams, self.width
        keep_trail = recipe.options.logprobs or recipe.top_logprobs
        alternatives: list[Any] = [None] * len(beams)
        if recipe.top_logprobs:
            alternatives = [step.alternatives[beam.row] for beam in beams]
        at_limit = length >= self.request.budget
        running: list[_Beam] = []
        ranked = zip(*(field[places] for field in step.candidates), strict=True)
        for rank, (place, token, score, logprob) in enumerate(ranked):
            if token == NOT_FINITE:
                raise no_token_error(token)
            if token == NONE_LEFT or len(running) == width or (at_limit and rank == width):
                break
            parent = beams[place]
            tail = recipe.stops.advance(parent.tail, token) if recipe.stops else b""
            trail = [*parent.trail, (logprob, alternatives[place])] if keep_trail else parent.trail
            tokens = parent.tokens[:]
            tokens.append(token)
            beam = _Beam(place, tokens, score, trail, parent.pages, parent.constraint, tail or b"")
            if token in recipe.end_ids or tail is None or at_limit:
                reason: FinishReason = "stop" if tail is None else "length"
                if token not in recipe.end_ids:  # the device took it for one that goes on
                    self._slots = []
                if rank < width:
                    self._end(beam, "eos" if token in recipe.end_ids else reason)
                continue
            if beam.constraint:
                beam.constraint = beam.constraint.advance(token)
            running.append(beam)
        return running

    def _end(self, beam: _Beam, reason: FinishReason) -> None:
        kept, text = self._hypotheses, None
        if beam.constraint:  # a grammar allows every spelling of a text; the best one stands for it
            text = self._text(beam, reason)
            kept = self._cut_short if reason == "length" else kept
        kept.add((beam, reason), beam.score, len(beam.tokens), text)

    def _text(self, beam: _Beam, reason: FinishReason) -> bytes:
        piece = self.recipe.facts.need_tokenizer("a constraint").piece
        return b"".join(map(piece, beam.tokens[:-1] if reason == "eos" else beam.tokens))

    def _stream(self) -> None:
        """Send the tokens that every possible winner begins with."""
        finished = self._hypotheses.best(self.recipe.options.n)
        rivals = [*self._beams, *self._trailing, *(beam for _, (beam, _) in finished)]
        first, last = (pick(beam.tokens for beam in rivals) for pick in (min, max))
        agreed = next(
            (i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), None
        )
        _copy_trail(self._beams[0].trail[:agreed], self._output)
        self._output.update(first[:agreed])

    def _finish(self) -> None:
        n = self.recipe.options.n
        best = self._hypotheses.best(n)
        if self._cut_short:
            whole = {self._text(*ended) for _, ended in best}
            rest = [cut for cut in self._cut_short.best(n) if self._text(*cut[1]) not in whole]
            best = (best + rest)[:n]
        if not best:
            raise no_token_error(NONE_LEFT)
        self.finished = True
        for place, (score, (beam, reason)) in enumerate(best):
            output = Output(self.request, place) if place else self._output
            _copy_trail(beam.trail, output)
            self.request.deliver(place, output.finish(beam.tokens, reason, score), of=len(best))


def _copy_trail(trail: list[tuple[float, Any]], output: Output) -> None:
    output.logprobs = [logprob for logprob, _ in trail]
    output.alternatives = [alternatives for _, alternatives in trail]
