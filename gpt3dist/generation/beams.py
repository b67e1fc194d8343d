"""Beam search. The back end ranks the candidates; Python sees only those that survive."""

from array import array
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from gpt3dist.generation.constraints import Constraint
from gpt3dist.generation.group import GrowingGroup
from gpt3dist.generation.hypotheses import BeamHypotheses
from gpt3dist.generation.pages import PagePool
from gpt3dist.generation.records import FinishReason
from gpt3dist.generation.request import Output, Request
from gpt3dist.generation.step import NO_FILTERS, Step, ints, no_token_error
from gpt3dist.ops.plan import PAGE_TOKENS
from gpt3dist.ops.selection import NONE_LEFT, NOT_FINITE


@dataclass(slots=True)
class _Beam:
    parent: int  # its place among the beams of the step before
    tokens: array
    score: float  # summed log-probability
    trail: list[tuple[float, Any]]  # each token's log-probability and alternatives, if wanted
    pages: array
    constraint: Constraint | None
    tail: bytes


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

    def _begin(self, step: Step, row: int, last_page: array) -> None:
        self._beams = [_Beam(0, ints(), 0.0, [], last_page, self.recipe.constraint, b"")]
        self._ask(step, row)

    def decode(self, step: Step, pool: PagePool) -> None:
        beams, position = self._beams, len(self.prompt) + len(self._beams[0].tokens) - 1
        self.keep_only(pool, set().union(*(beam.pages for beam in beams + self._trailing)))
        first_row, previous = len(step.outputs), None
        for beam in beams:
            if position % PAGE_TOKENS == 0:
                beam.pages = beam.pages + ints([self.allocate(pool)])
            elif beam.parent == previous:  # the first child continues its parent's last page
                beam.pages = self.fork(step, pool, beam.pages)
            previous = beam.parent
            step.add_rows(beam.tokens[-1:], position, 1, self.shared, beam.pages)
        self._ask(step, first_row)

    def _ask(self, step: Step, first_row: int) -> None:
        rules, edits = step.beams, self.recipe.edits
        for row, beam in enumerate(self._beams, first_row):
            edited = edits(rules, self.prompt, beam.tokens, beam.constraint)
            rules.add(row, 0, NO_FILTERS, beam.score, edited)
        places = step.want_best(len(self._beams), self._candidates)
        rows = range(first_row, first_row + len(self._beams))
        step.want_alternatives(rows, self.recipe.top_logprobs)
        step.recorders.append((self, partial(self._record, step, first_row, places)))
        self.awaited = True

    def _record(self, step: Step, first_row: int, places: slice) -> None:
        self.awaited = False
        length = len(self._beams[0].tokens) + 1
        running = self._select(step, first_row, places, length)
        if self._trailing:
            running, self._trailing = self._still_able(self._trailing, length), []
        elif running and self._hypotheses.is_done(running[0].score, length):
            running = []
        elif length + 1 == self.request.budget:
            running, self._trailing = running[: self._leaders], running[self._leaders :]
        if not running:
            self._finish()
            return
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

    def _select(self, step: Step, first_row: int, places: slice, length: int) -> list[_Beam]:
        """The beams that go on, best first. One that ends counts only if it is within the width."""
        recipe, beams, width = self.recipe, self._beams, self.width
        keep_trail = recipe.options.logprobs or recipe.top_logprobs
        alternatives: list[Any] = [None] * len(beams)
        if recipe.top_logprobs:
            alternatives = [step.alternatives[first_row + place] for place in range(len(beams))]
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
