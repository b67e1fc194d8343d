"""Guessing the next tokens, so that one pass over the weights can settle several.

The real step accepts exactly the tokens that it would have drawn anyway, so guesses, and the
timings that steer them, change speed only.
"""

import time
from array import array

from gpt3dist.generation.forecast import DraftOdds, Timings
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
_EARLY_STOP_GAIN = 1.08  # of ending a draft at a close call, over any fixed length
_RETRY_STEPS = 100  # how often a draft that does not pay gets another try


def _tokens_per_step(odds: float, guesses: int) -> float:
    return (1 - odds ** (guesses + 1)) / (1 - odds) if odds < 1 else guesses + 1


class Speculator:
    def __init__(self, runner: Runner, pool: PagePool) -> None:
        self._runner, self._pool = runner, pool
        self._timings: dict[int, Timings] = {}
        self._has_draft: bool | None = None if runner.draft_share else False  # None: not yet
        self._odds = DraftOdds()
        self._steps = self._steps_without_draft = self._tokens_left = 0
        self._pending: list[tuple[Sample, int, array, array]] = []
        self._margins: dict[Sample, list[float]] = {}  # of the guesses that the draft has made
        self._started = 0.0
        self.guessed = self.accepted = 0

    def propose(self, groups: list[Group]) -> None:
        """Fill the samples' `guesses`, if all that runs is a few plain samples."""
        self._pending, self._margins = [], {}
        if len(groups) > _MOST_SAMPLES:
            return
        plain = [group for group in groups if isinstance(group, SampleGroup) and group.can_guess]
        pairs = [(group, sample) for group in plain for sample in group.samples]
        if len(plain) < len(groups) or not 0 < len(pairs) <= _MOST_SAMPLES:
            return
        timings = self._timings.setdefault(len(pairs), Timings(self._runner.draft_share))
        left = [group.request.budget - len(sample.tokens) - 1 for group, sample in pairs]
        most = min(_MOST_GUESSES, _MOST_ROWS // len(pairs) - 1, max(left)) if timings.plain else 0
        self._consider_building(max(left) // len(pairs))
        copied = [
            _repeated(g.prompt + s.tokens, min(most, n))
            for (g, s), n in zip(pairs, left, strict=True)
        ]
        odds = [s.repeat_odds if text else 0 for (_, s), text in zip(pairs, copied, strict=True)]
        count, draft_rate = self._choose(timings, most, odds)
        if draft_rate:
            self._draft(timings, pairs, [min(most, n) for n in left], draft_rate)
        else:
            for (group, sample), text in zip(pairs, copied, strict=True):
                for token in text[:count]:
                    if not _guess(group, sample, token):
                        break
        for (_, sample), text in zip(pairs, copied, strict=True):
            self._pending.append((sample, len(sample.tokens), sample.guesses[:], text))
        self._started = time.perf_counter()

    def observe(self) -> None:
        """Learn from the step that has just been recorded."""
        if not self._pending:
            return
        longest = max(len(guesses) for _, _, guesses, _ in self._pending)
        self._timings[len(self._pending)].note_real(longest, time.perf_counter() - self._started)
        for sample, known, guesses, copied in self._pending:
            new = sample.tokens[known:]
            for guess, token in zip(copied, new, strict=False):
                sample.repeat_odds += 0.15 * ((guess == token) - sample.repeat_odds)
                if guess != token:
                    break
            outcomes = [guess == token for guess, token in zip(guesses, new, strict=False)]
            self.guessed += len(guesses)
            self.accepted += sum(outcomes)
            for margin, hit in zip(self._margins.get(sample, ()), outcomes, strict=False):
                self._odds.note(margin, hit)

    def _consider_building(self, tokens_left: int) -> None:
        """Build the draft once the steps so far and half of those to come would repay it.

        Only when `tokens_left` rises, as a call starts or its batch shrinks. Otherwise it waits for
        the next call, which may never come.
        """
        self._steps += 1
        arrived, self._tokens_left = tokens_left > self._tokens_left, tokens_left
        if arrived and self._has_draft is None:
            share = self._runner.draft_share
            cost, saving = 100 * share, max(1 - 1.5 * share, 0.05)  # in steps; in a step's time
            if (self._steps + tokens_left / 2) * saving >= cost:
                self._has_draft = self._runner.build_draft()

    def _choose(self, timings: Timings, most: int, repeat_odds: list[float]) -> tuple[int, float]:
        """How many guesses to copy from a repeat; or 0, and the draft's tokens a second."""
        if not most or not (self._has_draft or any(repeat_odds)):
            return 0, 0
        best, choice = _MARGIN / timings.plain, (0, 0.0)
        for count in range(1, most + 1):
            seconds = timings.real(count)
            if any(repeat_odds):
                tokens = sum(_tokens_per_step(odds, count) for odds in repeat_odds)
                if (rate := tokens / len(repeat_odds) / seconds) > best:
                    best, choice = rate, (count, 0)
            if self._has_draft:
                tokens = _tokens_per_step(self._odds.overall, count)
                tokens *= _EARLY_STOP_GAIN if len(repeat_odds) == 1 else 1
                if (rate := tokens / (seconds + count * timings.draft)) > best:
                    best, choice = rate, (0, rate)
        self._steps_without_draft = 0 if choice[1] else self._steps_without_draft + 1
        if self._has_draft and not choice[0] and self._steps_without_draft >= _RETRY_STEPS:
            self._steps_without_draft = 0
            self._odds.forgive()
            return 0, best
        return choice

    def _draft(
        self,
        timings: Timings,
        pairs: list[tuple[SampleGroup, Sample]],
        room: list[int],
        rate: float,
    ) -> None:
        """Go on while one more guess is expected to yield over `rate` tokens a second."""
        alive = {sample: 1.0 for _, sample in pairs}  # the odds that all its guesses are right
        for count in range(max(room)):
            started, step = time.perf_counter(), Step()
            going = [p for p, n in zip(pairs, room, strict=True) if len(p[1].guesses) == count < n]
            gain = self._odds.overall * sum(alive[sample] for _, sample in going) / len(pairs)
            longer = timings.real(count + 1) - timings.real(count)
            if not going or (count and gain < rate * (timings.draft + longer)):
                return
            for group, sample in going:
                group.add_draft_row(step, self._pool, sample)
            self._runner.launch(step.plan(draft=True))
            step.select(self._runner.finish())
            for (group, sample), token, margin in zip(
                going, step.tokens, step.logprobs, strict=True
            ):
                if _guess(group, sample, token):
                    self._margins.setdefault(sample, []).append(margin)
                    alive[sample] *= self._odds.given(margin)
            timings.note_draft(time.perf_counter() - started)


def _guess(group: SampleGroup, sample: Sample, token: int) -> bool:
    """Nothing follows an end token, so guessing one would gain nothing."""
    return token >= 0 and token not in group.recipe.end_ids and sample.guess(token)


def _repeated(history: array, count: int) -> array:
    """What followed the last few tokens the previous time, continued in a loop if it is short."""
    start = next(repeats(history, _REPEAT), None) if count > 0 else None
    return ints() if start is None else (history[start : start + count] * count)[:count]
