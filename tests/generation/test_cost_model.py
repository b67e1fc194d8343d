import math
import random
from unittest.mock import Mock

import pytest

from gpt3dist.generation.cost_model import AcceptanceRates, StepTimes
from gpt3dist.generation.speculation import Speculator


@pytest.mark.parametrize("slope", [0.01, 0.2])
def test_the_cost_of_a_draft_token_is_learned_through_noise_and_a_change_of_speed(slope):
    rng, timings = random.Random(0), StepTimes(draft_share=0.1)
    for step in range(300):
        plain, drafts = (0.006 if step < 250 else 0.011), rng.randint(0, 6)
        interrupted = 3 if step % 41 == 0 else 1
        seconds = plain * math.exp(slope * drafts) * rng.uniform(0.97, 1.03) * interrupted
        timings.note_real(drafts, seconds)
        timings.note_draft(0.3 * plain)
    for drafts in (0, 5):
        assert timings.real(drafts) == pytest.approx(0.011 * math.exp(slope * drafts), rel=0.08)
    assert timings.draft == pytest.approx(0.3 * 0.011, rel=0.08)


def test_extra_experts_are_counted_before_a_longer_step_is_timed_and_not_twice_after():
    timings = StepTimes(0, growth=lambda drafts: 1 + 0.5 * drafts)
    timings.note_real(0, 0.01)
    assert timings.real(4) == pytest.approx(0.03, rel=0.1)
    for drafts in [0, 3, 1, 6] * 10:
        timings.note_real(drafts, 0.01 * (1 + 0.5 * drafts))
    assert timings.real(4) == pytest.approx(0.03, rel=0.01)


def test_odds_follow_what_happened_at_each_margin():
    odds = AcceptanceRates()
    for _ in range(200):
        odds.note(0.01, hit=True)
        odds.note(5, hit=False)
    assert odds.given(0.02) > 0.95
    assert odds.given(math.inf) < 0.05
    assert odds.overall == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("calls", "expected"),
    [([128], []), ([128, 128, 128], [(1, 127)]), ([256], [(0, 255)]), ([20] * 9, [(5, 19)])],
)
def test_the_draft_is_built_at_the_start_of_a_call_or_not_at_all(calls, expected):
    """With this share, 100 steps repay it."""
    executor, built = Mock(draft_share=0.4), []
    speculator = Speculator(executor)
    for call, tokens in enumerate(calls):
        for left in reversed(range(tokens)):
            executor.reset_mock()
            speculator._consider_building(left)
            if executor.build_draft.called:
                built.append((call, left))
    assert built == expected
