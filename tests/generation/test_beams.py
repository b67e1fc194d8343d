import random

import pytest
from generation.support import (
    TINY_END,
    assert_joins,
    idle,
    oracle,
    random_ids,
    their_generate,
    tiny_with_pages,
)

from gpt3dist import BeamHypotheses


@pytest.fixture(scope="module")
def twin(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("beams") / "tiny"
    tiny.save_pretrained(folder)
    return oracle(folder)


def test_random_searches_match_transformers(tiny, twin):
    reasons, early = set(), 0
    for seed in range(80):
        rng = random.Random(seed)
        prompt, width = random_ids(rng.randint(1, 40), seed), rng.choice([2, 3, 4, 7, 16])
        budget = rng.randint(1, 20)
        options = {
            "max_new_tokens": budget,
            "min_new_tokens": rng.choice([0, 0, rng.randint(0, budget)]),
            "length_penalty": rng.choice([-1.0, 0.0, 0.6, 1.0, 2.0]),
            "early_stopping": rng.choice([False, True, "never"]),
            "repetition_penalty": rng.choice([1.0, 1.0, 0.8, 1.4]),
            "no_repeat_ngram_size": rng.choice([0, 0, 1, 2, 3]),
        }
        # End tokens that the model really produces.
        likely = {t for c in tiny.beam_search([prompt], beam_width=8, n=8) for t in c.tokens[:8]}
        ends = rng.sample(sorted(likely - {TINY_END}), rng.randint(0, 3))
        n, before = rng.randint(1, width), idle(tiny).steps
        found = tiny.beam_search([prompt], beam_width=width, n=n, stop_token_ids=ends, **options)
        rows, scores = their_generate(
            twin, prompt, [TINY_END, *ends], num_beams=width, num_return_sequences=n, **options
        )
        assert [beam.tokens for beam in found] == rows, seed
        assert [beam.score for beam in found] == pytest.approx(scores, rel=1e-4), seed
        reasons |= {beam.finish_reason for beam in found}
        early += idle(tiny).steps - before < budget
    assert reasons == {"eos", "length"}
    assert early >= 5


def test_a_wide_search_for_few_results_skips_only_hopeless_beams(tiny):
    saved, second_passes = 0, 0
    for seed in range(60):
        rng = random.Random(seed)
        prompt, width = random_ids(rng.randint(1, 15), seed), rng.choice([32, 50, 100])
        options = {"beam_width": width, "max_new_tokens": rng.randint(2, 20), "top_logprobs": 1}
        options |= {"length_penalty": rng.choice([-1, 0, 1, 2]), "early_stopping": "never"}
        options |= {"repetition_penalty": rng.choice([1, 0.5, 2])}
        options |= {"stop_token_ids": rng.sample(range(256), rng.choice([0, 0, 20]))}
        start, whole = idle(tiny), tiny.beam_search([prompt], n=width, **options)
        middle, few = idle(tiny), tiny.beam_search([prompt], n=rng.randint(1, 4), **options)
        end = idle(tiny)
        assert few == whole[: len(few)], seed
        assert_joins(list(tiny.stream_generate(prompt, **options)), whole[0])
        saved += end.rows - middle.rows < middle.rows - start.rows
        second_passes += end.steps - middle.steps > middle.steps - start.steps
    assert saved >= 20 and second_passes >= 5


def test_width_one_is_greedy(tiny):
    [beam] = tiny.beam_search("abc", beam_width=1, logprobs=True)
    [greedy] = tiny.generate("abc", temperature=0, logprobs=True)
    assert (beam.tokens, beam.logprobs) == (greedy.tokens, greedy.logprobs)


def test_the_widest_search_is_wider_than_the_vocabulary(tiny, twin):
    found = tiny.beam_search([[1, 2, 3]], beam_width=1024, n=1024, max_new_tokens=3)
    rows, scores = their_generate(
        twin, [1, 2, 3], [TINY_END], num_beams=1024, num_return_sequences=1024, max_new_tokens=3
    )
    assert [beam.score for beam in found] == pytest.approx(scores, abs=1e-4)
    assert {tuple(beam.tokens) for beam in found} == set(map(tuple, rows))
    idle(tiny)


def test_fewer_sequences_than_asked_for_are_not_padded(tiny):
    found = tiny.beam_search("abc", beam_width=300, n=300, max_new_tokens=1)
    assert sorted(beam.tokens for beam in found) == [[token] for token in range(257)]


def test_results_are_in_prompt_order_and_best_first(tiny):
    found = tiny.beam_search(["a", "b", "c"], n=6, max_new_tokens=5)
    assert [beam.index for beam in found] == [0] * 6 + [1] * 6 + [2] * 6
    assert found == sorted(found, key=lambda beam: (beam.index, -beam.score))


def test_the_prompt_is_stored_once():
    prompt = random_ids(900)
    with tiny_with_pages(56 + 32) as generator:
        assert generator.stats().pages == 56 + 32
        found = generator.beam_search([prompt, prompt[::-1]], n=32, max_new_tokens=13)
        assert len(found) == 64
        assert idle(generator).rows == 2 * (900 + 12 * 32)
        with pytest.raises(ValueError, match="raise kv_memory"):
            generator.beam_search([prompt], beam_width=32, max_new_tokens=14)


def test_each_beam_ends_at_its_own_stop(gpt2):
    options = {"stop": " six", "max_new_tokens": 8, "length_penalty": 0, "logprobs": True}
    found = gpt2.beam_search("one, two, three,", beam_width=4, n=4, **options)
    stopped = [beam for beam in found if beam.finish_reason == "stop"]
    assert stopped[0].text == " four, five,"
    assert len({len(beam.tokens) for beam in stopped}) > 1
    for beam in stopped:
        assert " six" not in gpt2.tokenizer.decode(beam.tokens[:-1])
        assert gpt2.tokenizer.decode(beam.tokens).startswith(beam.text + " six")
        assert beam.score == pytest.approx(sum(beam.logprobs), abs=1e-5)


@pytest.mark.parametrize("penalty", [0, 1, 2])
def test_scores_and_logprobs_agree_with_rescoring(tiny, penalty):
    prompt = random_ids(200)
    options = {"length_penalty": penalty, "max_new_tokens": 20, "top_logprobs": 2}
    for beam in tiny.beam_search([prompt], n=4, **options):
        [scored] = tiny.score([prompt + beam.tokens], top_logprobs=2)
        assert beam.logprobs == scored.logprobs[199:]
        assert beam.top_logprobs == scored.top_logprobs[199:]
        assert beam.score == pytest.approx(sum(beam.logprobs) / len(beam.tokens) ** penalty, 1e-5)


def test_streamed_beams_join_to_the_results(tiny):
    early = 0
    for seed in range(40):
        rng, prompt = random.Random(seed), random_ids(5, seed)
        width = rng.randint(1, 4)
        seen = tiny.beam_search([prompt], max_new_tokens=30)[0].tokens
        options = {"beam_width": width, "n": rng.randint(1, width), "max_new_tokens": 30}
        options |= {"top_logprobs": 1, "length_penalty": rng.choice([0, 1, 2])}
        options |= {"stop_token_ids": rng.sample(seen, rng.randint(0, 1))}
        options |= {"stop": [chr(token) for token in rng.sample(seen, 1) if token < 128]}
        chunks = list(tiny.stream_generate(prompt, **options))
        for place, beam in enumerate(tiny.beam_search([prompt], **options)):
            assert_joins([chunk for chunk in chunks if chunk.sample == place], beam)
        early += width > 1 and chunks[0].finish_reason is None
    assert early >= 10


def test_hypotheses_keep_the_best_of_each_key():
    for seed in range(50):
        rng, kept, best = random.Random(seed), BeamHypotheses(4), {}
        for _ in range(30):
            key, score = rng.randrange(9), -rng.random()
            kept.add(key, score, 1, key)
            best[key] = max(score, best.get(key, score))
            assert kept.best(4) == sorted(((s, k) for k, s in best.items()), reverse=True)[:4]
