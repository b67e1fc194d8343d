"""OpenAI's penalties and logit_bias, against its formula as a logits processor of transformers."""

import pytest
import torch
from conftest import TINY
from generation.support import TINY_END, make_drafts_pay, on_cpu, oracle, their_generate

from gpt3dist.ops.reference import selection

PROMPT = [*b"abcabc"]
CASES = [
    {"presence_penalty": 0.7},
    {"frequency_penalty": 0.2},
    {"logit_bias": {5: 0.9, "19": -100}},
    {"frequency_penalty": 0.3, "presence_penalty": -0.8, "logit_bias": {5: 2, 6: 1.7}},
]


def formula(presence_penalty=0, frequency_penalty=0, logit_bias=()):
    def process(ids, scores):
        counts = torch.nn.functional.one_hot(ids[:, len(PROMPT) :], scores.shape[1]).sum(1)
        scores = scores - counts * frequency_penalty - (counts > 0) * presence_penalty
        for token in logit_bias:
            scores[:, int(token)] += logit_bias[token]
        return scores

    return [process]


@pytest.fixture(scope="module")
def theirs(tiny, tmp_path_factory):
    tiny.save_pretrained(folder := tmp_path_factory.mktemp("penalties") / "model")
    return oracle(folder)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_greedy_tokens_and_beams_follow_the_formula(theirs, backend, monkeypatch):
    monkeypatch.setattr(selection, "_SAMPLED_LOGITS", 1)  # so that a batch is sampled in parts
    make_drafts_pay(monkeypatch)
    with on_cpu(TINY, backend=backend, threads=1) as ours:
        [plain] = ours.generate([PROMPT], temperature=0, max_new_tokens=16)
        for case in CASES:
            same = {"max_new_tokens": 16, "logits_processor": formula(**case)}
            [expected], _ = their_generate(theirs, PROMPT, [TINY_END], **same)
            found = ours.generate([PROMPT], temperature=0, max_new_tokens=16, n=2, **case)
            assert [c.tokens for c in found] == [expected] * 2 and expected != plain.tokens

            same |= {"num_beams": 3, "num_return_sequences": 3}
            rows, scores = their_generate(theirs, PROMPT, [TINY_END], **same)
            found = ours.beam_search([PROMPT], beam_width=3, n=3, max_new_tokens=16, **case)
            assert [c.tokens for c in found] == rows
            assert [c.score for c in found] == pytest.approx(scores, abs=1e-4)


def test_a_bias_steers_sampling_but_not_the_reported_logprobs(tiny):
    [found] = tiny.generate([PROMPT], logit_bias={7: 100}, max_new_tokens=5, logprobs=True)
    assert found.tokens == [7] * 5
    assert found.logprobs == tiny.score([PROMPT + found.tokens])[0].logprobs[-5:]


def test_neutral_values_change_nothing(tiny):
    neutral = {"top_k": -1, "presence_penalty": 0, "frequency_penalty": 0, "logit_bias": {}}
    assert tiny.generate("a", seed=1, **neutral) == tiny.generate("a", seed=1)
