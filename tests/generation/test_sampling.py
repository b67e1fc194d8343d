from collections import Counter

import pytest
import scipy.stats
import torch
import transformers
from generation.support import TINY_END

PROMPT = [10, 20, 30]


def exact_distribution(generator, prompt, temperature=1.0, top_k=257, top_p=1.0, min_p=0.0):
    """The model's own log-probabilities, through transformers' filters."""
    scores = generator.score([[*prompt, token] for token in range(257)])
    logits = torch.tensor([[score.logprobs[-1] for score in scores]], dtype=torch.float64)
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        logits = warper(None, logits)
    return logits.softmax(1)[0]


def assert_drawn_from(tokens, chances):
    counts = torch.bincount(torch.tensor(tokens), minlength=len(chances)).double()
    assert counts[chances == 0].sum() == 0
    expected = chances * len(tokens)
    common = expected >= 5
    bins = [[*values[common], values[~common].sum()] for values in (counts, expected)]
    size = len(bins[0]) - int(bins[1][-1] == 0)
    assert size > 2
    assert scipy.stats.chisquare(bins[0][:size], bins[1][:size]).pvalue > 1e-3


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 2.0},
        {"top_k": 10},
        {"top_p": 0.7},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 60, "top_p": 0.9, "min_p": 0.05},
    ],
    ids=str,
)
def test_frequencies(tiny, filters):
    tokens = [
        found.tokens[0]
        for seed in range(6)
        for found in tiny.generate([PROMPT], n=1000, seed=seed, max_new_tokens=1, **filters)
    ]
    assert_drawn_from(tokens, exact_distribution(tiny, PROMPT, **filters))


def test_successive_draws_are_independent(tiny):
    chances = torch.zeros(257, 257, dtype=torch.float64)
    first = exact_distribution(tiny, PROMPT, top_k=4)
    for token in first.nonzero()[:, 0].tolist():
        chances[token] = first[token] * exact_distribution(tiny, [*PROMPT, token], top_k=4)
    found = tiny.generate([PROMPT], n=1024, seed=0, top_k=4, max_new_tokens=2, ignore_eos=True)
    assert_drawn_from([257 * c.tokens[0] + c.tokens[1] for c in found], chances.flatten())


def test_seeds(tiny):
    def draw(**options):
        return [tuple(c.tokens) for c in tiny.generate([PROMPT], ignore_eos=True, **options)]

    assert draw(seed=1) == draw(seed=1)
    assert len({*(draw(seed=s)[0] for s in (0, 1, -1, 2**64 + 1, None, None))}) == 6
    assert len(set(draw(seed=1, n=5))) == 5
    assert draw(seed=1, n=5)[:2] == draw(seed=1, n=2)
    assert draw(seed=1, max_new_tokens=9)[0] == draw(seed=1)[0][:9]


@pytest.mark.parametrize(
    "options",
    [
        *({"temperature": value} for value in (1e-4, 1e-38, 1e-45, 1e-300)),
        *({"top_p": value} for value in (1e-9, 1e-300)),
        {"top_k": 1},
        {"min_p": 1},
    ],
    ids=str,
)
def test_extreme_filters_give_the_greedy_text(gpt2, options):
    greedy = gpt2.generate("The tide went", temperature=0, max_new_tokens=3)
    assert gpt2.generate("The tide went", seed=1, max_new_tokens=3, **options) == greedy


def test_a_huge_top_k_is_no_filter(tiny):
    assert tiny.generate("abc", top_k=10**30, seed=1) == tiny.generate("abc", seed=1)


def test_logprobs_are_of_the_unmodified_distribution(tiny):
    options = {"temperature": 0.5, "top_k": 5, "repetition_penalty": 2, "min_new_tokens": 9}
    [found] = tiny.generate([PROMPT], logprobs=True, **options)
    assert found.logprobs == tiny.score([PROMPT + found.tokens])[0].logprobs[2:]


def test_top_p_decays_to_its_bound(tiny):
    options = {"top_p": 0.99, "top_p_decay": 1e-9, "n": 20, "seed": 1, "max_new_tokens": 5}
    found = tiny.generate([PROMPT], top_logprobs=1, ignore_eos=True, **options)
    assert len({c.tokens[0] for c in found}) > 1
    assert all(c.tokens[1:] == [top[0][0] for top in c.top_logprobs[1:]] for c in found)
    bounded = tiny.generate([PROMPT], top_p_bound=0.99, **options)
    assert bounded == tiny.generate([PROMPT], **options | {"top_p_decay": 1})


def test_end_tokens(tiny):
    options = {"temperature": 1e6, "n": 64, "seed": 1, "max_new_tokens": 100}
    found = tiny.generate([PROMPT], min_new_tokens=30, stop_token_ids=[65], **options)
    ended = [c for c in found if c.finish_reason == "eos"]
    assert Counter(c.tokens[-1] for c in ended).keys() == {65, TINY_END}
    assert min(len(c.tokens) for c in found) > 30
    assert all(c.text == tiny.tokenizer.decode(c.tokens[:-1]) for c in ended)
    ignoring = tiny.generate([PROMPT], ignore_eos=True, **options)
    assert {len(c.tokens) for c in ignoring} == {100}
    assert any(TINY_END in c.tokens for c in ignoring)


def test_no_newline_after_a_colon(gpt2):
    options = {"temperature": 0, "max_new_tokens": 1}
    assert gpt2.generate("The list is as follows:", **options)[0].text == "\n"
    [found] = gpt2.generate("The list is as follows:", prevent_newline_after_colon=True, **options)
    assert found.text != "\n"
