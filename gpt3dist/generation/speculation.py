"""Guessing the next tokens, so that one pass over the weights can settle several.

The real step accepts exactly the tokens that it would have drawn anyway, so guesses, and the
timings that steer them, change speed only.
"""

import time
from array import array
from dataclasses import dataclass, field

from gpt3dist.generation.group import Group
from gpt3dist.generation.pages import PagePool
from gpt3dist.generation.recipe import repeats
from gpt3dist.generation.runner import Runner
from gpt3dist.generation.sampling import Sample, SampleGroup
from gpt3dist.generation.step import Step, ints

_MOST_SAMPLES = 8  # a larger batch already shares each pass over the weights
_MOST_ROWS = 36
_MOST_GUESSES = 11
_REPEAT = 3  # tokens that must match earlier text
_MARGIN = 1.04  # a predicted gain below this is taken for noise
_RETRY_STEPS = 100  # how often a draft that does not pay gets another try


@dataclass
class _Timings:
    """Seconds at one batch size."""

    draft: float | None = None
    real: dict[int, float] = field(default_factory=dict)  # by guesses a sample

    def estimate(self, guesses: int) -> float:
        """A length that has not been tried is hoped to cost little more than a shorter one."""
        known = max(tried for tried in self.real if tried <= guesses)
        return max(self.real[known], self.real[0]) * (1 + 0.02 * (guesses - known))

    def note(self, guesses: int, seconds: float) -> None:
        before = self.real.get(guesses)
        self.real[guesses] = now = _blend(before, seconds)
        for other in self.real:
            if other == guesses:
                continue
            # Contexts grow and machines get busy, which moves all lengths alike. Stale figures
            # also sink slowly, so that one unlucky step does not rule a length out for good.
            self.real[other] *= now / (before or now) * (0.999 if other else 0.9995)


def _blend(before: float | None, seconds: float) -> float:
    """Interruptions only ever add time, so a slow step counts for little."""
    if before is None:
        return seconds
    return before + (0.5 if seconds < before else 0.1) * (min(seconds, 1.5 * before) - before)


def _tokens_per_step(odds: float, guesses: int) -> float:
    return (1 - odds ** (guesses + 1)) / (1 - odds) if odds < 1 else guesses + 1


class Speculator:
    def __init__(self, runner: Runner, pool: PagePool) -> None:
        self._runner, self._pool = runner, pool
        self._timings: dict[int, _Timings] = {}
        self._has_draft: bool | None = None if runner.draft_share else False  # None: not yet
        self._hits, self._misses = 8.5, 1.5  # of the draft, fading
        self._steps = self._steps_without_draft = 0
        self._pending: list[tuple[Sample, int, array, array]] = []
        self._guesses, self._drafted, self._started = 0, False, 0.0
        self.guessed = self.accepted = 0

    def propose(self, groups: list[Group]) -> None:
        """Fill the samples' `guesses`, if all that runs is a few plain samples."""
        self._pending = []
        if len(groups) > _MOST_SAMPLES:
            return
        plain = [group for group in groups if isinstance(group, SampleGroup) and group.can_guess]
        pairs = [(group, sample) for group in plain for sample in group.samples]
        if len(plain) < len(groups) or not 0 < len(pairs) <= _MOST_SAMPLES:
            return
        timings = self._timings.setdefault(len(pairs), _Timings())
        left = [group.request.budget - len(sample.tokens) - 1 for group, sample in pairs]
        most = min(_MOST_GUESSES, _MOST_ROWS // len(pairs) - 1, max(left)) if timings.real else 0
        self._consider_building(max(left) // len(pairs))
        copied = [
            _repeated(g.prompt + s.tokens, min(most, n))
            for (g, s), n in zip(pairs, left, strict=True)
        ]
        odds = [s.repeat_odds if text else 0 for (_, s), text in zip(pairs, copied, strict=True)]
        self._guesses, self._drafted = self._choose(timings, most, odds)
        if self._drafted:
            self._draft(timings, pairs, left)
        else:
            for (group, sample), text in zip(pairs, copied, strict=True):
                for token in text[: self._guesses]:
                    if not _guess(group, sample, token):
                        break
        self._guesses = max(len(sample.guesses) for _, sample in pairs)
        for (_, sample), text in zip(pairs, copied, strict=True):
            self._pending.append((sample, len(sample.tokens), sample.guesses[:], text))
        self._started = time.perf_counter()

    def observe(self) -> None:
        """Learn from the step that has just been recorded."""
        if not self._pending:
            return
        self._timings[len(self._pending)].note(self._guesses, time.perf_counter() - self._started)
        for sample, known, guesses, copied in self._pending:
            new = sample.tokens[known:]
            for guess, token in zip(copied, new, strict=False):
                sample.repeat_odds += 0.15 * ((guess == token) - sample.repeat_odds)
                if guess != token:
                    break
            outcomes = [guess == token for guess, token in zip(guesses, new, strict=False)]
            self.guessed += len(guesses)
            self.accepted += sum(outcomes)
            for hit in outcomes if self._drafted else ():
                self._hits = 0.99 * self._hits + hit
                self._misses = 0.99 * self._misses + (not hit)

    def _consider_building(self, tokens_left: int) -> None:
        """Build the draft once the steps so far and half of those to come would repay it."""
        self._steps += 1
        if self._has_draft is None:
            share = self._runner.draft_share
            cost, saving = 100 * share, max(1 - 1.5 * share, 0.05)  # in steps; in a step's time
            if (self._steps + tokens_left / 2) * saving >= cost:
                self._has_draft = self._runner.build_draft()

    def _choose(self, timings: _Timings, most: int, repeat_odds: list[float]) -> tuple[int, bool]:
        """How many guesses give the most tokens a second, and whether the draft makes them."""
        if not most or not (self._has_draft or any(repeat_odds)):
            return 0, False
        plain = timings.estimate(0)
        draft_seconds = timings.draft or plain * self._runner.draft_share
        draft_odds = self._hits / (self._hits + self._misses)
        best, choice = _MARGIN / plain, (0, False)
        for count in range(1, most + 1):
            seconds = timings.estimate(count)
            if any(repeat_odds):
                tokens = sum(_tokens_per_step(odds, count) for odds in repeat_odds)
                if (rate := tokens / len(repeat_odds) / seconds) > best:
                    best, choice = rate, (count, False)
            if self._has_draft:
                rate = _tokens_per_step(draft_odds, count) / (seconds + count * draft_seconds)
                if rate > best:
                    best, choice = rate, (count, True)
        self._steps_without_draft = 0 if choice[1] else self._steps_without_draft + 1
        if self._has_draft and not choice[0] and self._steps_without_draft >= _RETRY_STEPS:
            self._steps_without_draft = 0
            self._hits, self._misses = self._hits / 2 + 1.7, self._misses / 2 + 0.3
            return 1, True
        return choice

    def _draft(
        self, timings: _Timings, pairs: list[tuple[SampleGroup, Sample]], left: list[int]
    ) -> None:
        for count in range(self._guesses):
            started, step = time.perf_counter(), Step()
            going = [p for p, n in zip(pairs, left, strict=True) if len(p[1].guesses) == count < n]
            if not going:
                return
            for group, sample in going:
                group.add_draft_row(step, self._pool, sample)
            self._runner.launch(step.plan(draft=True))
            step.select(self._runner.finish())
            for (group, sample), token in zip(going, step.tokens, strict=True):
                _guess(group, sample, token)
            timings.draft = _blend(timings.draft, time.perf_counter() - started)


def _guess(group: SampleGroup, sample: Sample, token: int) -> bool:
    """Nothing follows an end token, so guessing one would gain nothing."""
    return token >= 0 and token not in group.recipe.end_ids and sample.guess(token)


def _repeated(history: array, count: int) -> array:
    """What followed the last few tokens the previous time, continued in a loop if it is short."""
    start = next(repeats(history, _REPEAT), None) if count > 0 else None
    return ints() if start is None else (history[start : start + count] * count)[:count]
