"""Published models in fp32, against transformers."""

import pytest
import torch
import transformers
from conftest import GPT2, SMOLLM
from generation.support import oracle, prose, their_generate, their_logprobs


@pytest.fixture(scope="module")
def pair(real_model, plain):
    return plain(real_model), oracle(real_model)


def assert_same_beams(ours, theirs, ids, width, **options):
    found = ours.beam_search([ids], beam_width=width, n=width, **options)
    ends = [theirs.generation_config.eos_token_id]
    rows, scores = their_generate(
        theirs, ids, ends, num_beams=width, num_return_sequences=width, **options
    )
    assert [beam.tokens for beam in found] == rows
    assert [beam.score for beam in found] == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize("long", [False, True], ids=["short", "long"])
def test_logprobs_and_greedy_tokens(pair, long):
    ours, theirs = pair
    ids = prose(ours, min(ours.config.max_positions - 12, 2000) if long else 9)
    [found] = ours.generate([ids], temperature=0, max_new_tokens=12, top_logprobs=3)
    whole = ids + found.tokens
    table = their_logprobs(theirs, whole)
    expected = table[range(len(whole) - 1), whole[1:]]
    new = table[len(ids) - 1 : -1]
    assert found.tokens == new.argmax(1).tolist()
    assert found.logprobs == pytest.approx(expected[len(ids) - 1 :].tolist(), abs=1e-3)
    assert [[token for token, _ in top] for top in found.top_logprobs] == new.topk(3)[1].tolist()

    [scored] = ours.score([whole])
    assert scored.tokens == whole
    assert scored.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert scored.perplexity == pytest.approx(torch.exp(-expected.mean()).item(), rel=1e-3)
    assert scored.logprobs[len(ids) - 1 :] == found.logprobs


def test_greedy_with_penalties(pair):
    ours, theirs = pair
    ids = ours.encode("one two one two one two")
    options = {"max_new_tokens": 12, "repetition_penalty": 1.2, "no_repeat_ngram_size": 2}
    [found] = ours.generate([ids], temperature=0, **options)
    ends = [theirs.generation_config.eos_token_id]
    assert [found.tokens] == their_generate(theirs, ids, ends, **options)[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"length_penalty": 2.0, "early_stopping": "never", "no_repeat_ngram_size": 2}],
    ids=["default", "penalties"],
)
def test_beams(pair, options):
    ours, theirs = pair
    assert_same_beams(ours, theirs, ours.encode("The tide went"), 4, max_new_tokens=10, **options)


def test_beams_up_to_the_last_position(gpt2):
    assert_same_beams(gpt2, oracle(GPT2), prose(gpt2, 1018), 2, max_new_tokens=6)


def test_chat(plain):
    ours, question = plain(SMOLLM), "What is the capital of France?"
    messages = [{"role": "user", "content": question}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ours.encode(question, chat=True) == ours.encode(messages) == ids

    [found] = ours.generate(question, chat=True, temperature=0)
    assert [found] == ours.generate(messages, temperature=0)
    assert found.finish_reason == "eos"
    assert found.tokens[-1] == tokenizer.eos_token_id
    assert found.text == tokenizer.decode(found.tokens, skip_special_tokens=True)
    assert "Paris" in found.text
