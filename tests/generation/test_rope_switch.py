"""`dynamic` and `longrope`, whose frequencies depend on the length, beside transformers."""

import pytest
import torch
import transformers
from generation.support import (
    idle,
    make_drafts_pay,
    on_cpu,
    oracle,
    preempt_at_random,
    random_ids,
    their_generate,
    their_logprobs,
)

from gpt3dist import GPT3Model

ORIGINAL, END, NEW = 40, 255, 10
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + n / 10 for n in range(8)],
    "long_factor": [2 + 3 * n for n in range(8)],
}
# Before the switch, across it, ending at it, starting at it, just past it, and in two chunks.
PROMPTS = [random_ids(600, below=END)[:length] for length in (20, 35, 31, 40, 41, 70, 600)]


@pytest.fixture(scope="module", params=["dynamic", "longrope"])
def folder(request, tmp_path_factory):
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.25}
    sizes |= {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    if request.param == "dynamic":
        scaling = {"rope_type": "dynamic", "factor": 16.0}
        config = transformers.LlamaConfig(
            max_position_embeddings=ORIGINAL, rope_scaling=scaling, **sizes
        )
    else:
        config = transformers.Phi3Config(
            max_position_embeddings=640,
            original_max_position_embeddings=ORIGINAL,
            rope_scaling=dict(LONGROPE),
            **sizes,
        )
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp(request.param)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(path)
    return path


def workload(generator):
    """All at once, so that one step holds several sets of frequencies, and prefixes are shared."""
    options = {"max_new_tokens": NEW, "logprobs": True}
    futures = generator.submit(PROMPTS, temperature=0, **options)
    futures += generator.submit(PROMPTS, beam_width=3, n=3, **options)
    futures += generator.submit(PROMPTS, score=True)
    futures += generator.submit(PROMPTS, n=3, seed=1, **options)
    return [future.result(60) for future in futures]


@pytest.fixture(scope="module")
def results(folder):
    with on_cpu(folder, speculate=False) as generator:
        return workload(generator)


@pytest.mark.parametrize("index", range(len(PROMPTS)))
def test_each_request_is_as_transformers_runs_it_alone(folder, results, index):
    """A dynamic model there remembers its longest call, so each call gets a new one."""
    prompt = PROMPTS[index]
    [greedy], beams, [score], _ = results[index :: len(PROMPTS)]
    assert [greedy.tokens] == their_generate(oracle(folder), prompt, [END], max_new_tokens=NEW)[0]
    tokens, scores = their_generate(
        oracle(folder), prompt, [END], max_new_tokens=NEW, num_beams=3, num_return_sequences=3
    )
    assert [beam.tokens for beam in beams] == tokens
    assert [beam.score for beam in beams] == pytest.approx(scores, abs=1e-4)
    expected = their_logprobs(oracle(folder), prompt)[range(len(prompt) - 1), prompt[1:]]
    assert score.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def test_the_same_bits_under_preemption_on_several_ranks(folder, results, monkeypatch):
    preempt_at_random(monkeypatch, 0.3)
    with on_cpu(folder, tp=2, pp=2) as generator:
        assert workload(generator) == results
        assert idle(generator).preemptions > 10


def test_speculation_stops_at_the_switch(folder, monkeypatch):
    make_drafts_pay(monkeypatch)
    options = {"temperature": 0, "max_new_tokens": 60, "logprobs": True, "ignore_eos": True}
    prompt = [token for token in range(4) for token in (1, 2, 3, token)]
    with on_cpu(folder) as speculating, on_cpu(folder, speculate=False) as plain:
        monkeypatch.setattr(
            "gpt3dist.generation.speculation._ngram_lookup",
            lambda history, count: truth[len(history) :][: max(count, 0)],
        )
        [expected] = plain.generate([prompt], **options)
        truth = prompt + expected.tokens
        assert speculating.generate([prompt], **options) == [expected]
        assert idle(speculating).accepted_guesses > 30


def test_the_torch_back_end(folder, results):
    with on_cpu(folder, backend="torch") as generator:
        for ours, native in zip(workload(generator), results, strict=True):
            assert ours[0].tokens == native[0].tokens
            assert ours[0].logprobs == pytest.approx(native[0].logprobs, abs=2e-4)


@torch.no_grad()
def test_forward_chooses_its_frequencies_for_each_call(folder):
    model = GPT3Model.from_pretrained(folder, device="cpu")
    for prompt in PROMPTS[5], PROMPTS[3], PROMPTS[4]:
        ours = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        torch.testing.assert_close(ours, their_logprobs(oracle(folder), prompt), atol=2e-4, rtol=0)
    if model.config.rope.kind == "longrope":
        cache = model.inference_params(1, 64)
        model(torch.tensor([PROMPTS[3]]), inference_params=cache)
        with pytest.raises(ValueError, match="sequence_len_offset to 0"):
            model(torch.tensor([[1]]), inference_params=cache)
