"""Real models under preemption and out of working memory, and the cache of generated pages."""

import itertools

import pytest
import torch
from conftest import GPT2, TINY
from generation.support import idle, make_drafts_pay, on_cpu, preempt_at_random, prose, random_ids

from gpt3dist import EngineError
from gpt3dist.ops.native.program import NativeProgram
from gpt3dist.ops.native.selection import NativeLogits


def workload(generator, prompt, tokens):
    options = {"max_new_tokens": tokens, "top_logprobs": 2}
    futures = generator.submit([prompt], temperature=0, **options)
    futures += generator.submit([prompt], n=2, seed=1, repetition_penalty=1.2, **options)
    futures += generator.submit([prompt], beam_width=3, n=2, **options)
    futures += generator.submit([prompt], score=True, top_logprobs=2)
    futures += generator.submit([prompt], n=2, seed=1, choices=[" one two", " one", " two one"])
    return [future.result(120) for future in futures]


def test_preemption_changes_no_bit_of_gpt2(gpt2, monkeypatch):
    prompt = prose(gpt2, 27)
    expected = workload(gpt2, prompt, 8)
    preempt_at_random(monkeypatch, 0.3)
    with on_cpu(GPT2) as generator:
        assert workload(generator, prompt, 8) == expected
        assert idle(generator).preemptions > 3


def test_preemption_changes_no_bit_of_speculation(tiny, monkeypatch):
    options = {"temperature": 0, "max_new_tokens": 200, "ignore_eos": True, "logprobs": True}
    expected = tiny.generate(["abcabc", "xyz"], **options)
    make_drafts_pay(monkeypatch)
    preempt_at_random(monkeypatch, 0.3)
    with on_cpu(TINY) as generator:
        assert generator.generate(["abcabc", "xyz"], **options) == expected
        stats = idle(generator)
    assert stats.preemptions > 3 and stats.accepted_guesses


@pytest.mark.parametrize("kind", [{"temperature": 0}, {"beam_width": 2}], ids=str)
def test_the_next_turn_reuses_the_reply(tiny, kind):
    prompt, options = random_ids(40), {"ignore_eos": True, "logprobs": True}
    with on_cpu(TINY, speculate=False) as generator:
        [reply] = generator.generate([prompt], max_new_tokens=60, **options, **kind)
        turn, before = prompt + reply.tokens + [1, 2, 3], idle(generator).rows
        found = generator.generate([turn], max_new_tokens=1, temperature=0, **options)
        assert idle(generator).rows - before == 103 - 96
    assert found == tiny.generate([turn], max_new_tokens=1, temperature=0, **options)


def plant_out_of_memory(monkeypatch, owner, method, fails):
    real = getattr(owner, method)

    def failing(self, argument):
        if fails(argument):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(self, argument)

    monkeypatch.setattr(owner, method, failing)


@pytest.mark.parametrize("place", [(NativeProgram, "run"), (NativeLogits, "sample")])
def test_a_step_that_runs_out_of_memory_is_run_again(tiny, monkeypatch, place):
    """The first failure leaves the prompt's pages unwritten, though the cache has listed them."""
    prompt, calls = random_ids(100, seed=7), itertools.count()
    expected = workload(tiny, prompt, 20)
    with on_cpu(TINY) as generator:
        plant_out_of_memory(monkeypatch, *place, lambda _: next(calls) == 0)
        assert workload(generator, prompt, 20) == expected
        assert idle(generator).preemptions > 0


def test_a_request_that_can_never_run_fails_alone(tiny, monkeypatch):
    expected = tiny.generate([random_ids(400)], seed=1)
    with on_cpu(TINY) as generator:
        plant_out_of_memory(monkeypatch, NativeProgram, "run", lambda plan: plan.rows > 40)
        [wide] = generator.submit("abc", beam_width=50)
        assert generator.generate([random_ids(400)], seed=1) == expected
        with pytest.raises(EngineError, match=r"ran out of memory.*kv_memory"):
            wide.result(60)
        assert generator.generate("abc") and generator.error is None


def test_several_ranks_stop_when_one_runs_out_of_memory(monkeypatch):
    with on_cpu(TINY, tp=2) as generator:
        plant_out_of_memory(monkeypatch, NativeProgram, "run", lambda _: True)
        with pytest.raises(EngineError, match="rank 0 failed: CUDA out of memory"):
            generator.submit("abc")[0].result(60)
