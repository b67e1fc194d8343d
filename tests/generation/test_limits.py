"""Bad options and prompts, the context, KV memory and broken weights."""

import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from generation.support import TINY_END, idle, on_cpu, random_ids, tiny_with_pages

from gpt3dist import EngineError


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0.01},
        {"top_k": -2},
        {"presence_penalty": 3},
        {"logit_bias": {257: 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: 101}},
        {"logit_bias": {1: 1, "1": 2}},
        {"temperature": math.nan},
        {"temperature": -1},
        {"temperature": "0"},
        {"top_p": 0},
        {"min_p": 2},
        {"top_logprobs": 10**6},
        {"stop_token_ids": [257]},
        {"stop": "\ud800"},
        {"stop": ""},
        {"stop": ["a"] * 65},
        {"max_new_tokens": 0},
        {"max_new_tokens": True},
        {"min_new_tokens": 65},
        {"n": 1025},
        {"n": 3, "beam_width": 2},
        {"beam_width": 1025},
        {"top_p": 0.5, "beam_width": 2},
        {"length_penalty": 2},
        {"early_stopping": "always", "beam_width": 2},
        {"repetition_penalty": 0},
        {"logprobs": 5},
        {"choices": "yes"},
        {"choices": []},
        {"choices": ["a"], "regex": "a"},
        {"regex": "("},
        {"json_schema": "{"},
        {"chat": True},
        {"temprature": 1},
    ],
    ids=ascii,
)
def test_a_bad_option_is_refused_by_name_before_any_work(tiny, options):
    before = idle(tiny).steps
    with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(options))}\b"):
        tiny.generate("abc", **options)
    assert tiny.generate("abc", max_new_tokens=1)
    assert idle(tiny).steps == before + 1


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([1, 257], "257"),
        ([-1], "-1"),
        ([2**70], str(2**70)),
        ([1.0], "integers"),
        ("a\ud800", "surrogate"),
        (b"abc", "bytes"),
        (None, "NoneType"),
        ([1] * 1024, "1024 tokens.*context of 1024"),
        ([1] * 1025, "1025 tokens.*context of 1024"),
        ("a" * 2**24, "at least.*context of 1024"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_a_bad_prompt_is_named_and_the_rest_do_not_run(tiny, prompt, cause):
    before = idle(tiny).steps
    with pytest.raises((TypeError, ValueError), match=f"prompt 1: .*{cause}"):
        tiny.generate(["good", prompt])
    assert tiny.generate("abc", max_new_tokens=1)
    assert idle(tiny).steps == before + 1


def test_every_form_of_prompt(tiny):
    expected = tiny.generate("ab", seed=1)
    ids = tiny.encode("ab")
    for prompts in (["ab"], iter(["ab"]), ids, [tuple(ids)], np.array([ids]), torch.tensor(ids)):
        assert tiny.generate(prompts, seed=1) == expected
    assert tiny.generate([]) == []


@pytest.mark.parametrize("kind", [{}, {"beam_width": 3}])
@pytest.mark.parametrize("length", [1020, 1023])
def test_running_into_the_context(tiny, kind, length):
    [found] = tiny.generate([random_ids(length)], max_new_tokens=50, ignore_eos=True, **kind)
    assert (len(found.tokens), found.finish_reason) == (1024 - length, "length")


def test_an_empty_prompt_starts_from_the_end_of_a_document(tiny):
    expected = tiny.generate([[TINY_END]], seed=1)
    assert tiny.generate("", seed=1) == tiny.generate([[]], seed=1) == expected


def test_scoring_limits(tiny):
    full, single = tiny.score([random_ids(1024), [5]])
    assert len(full.logprobs) == 1023
    assert (single.tokens, single.logprobs, single.perplexity) == ([5], [], None)
    with pytest.raises(ValueError, match=r"1025 tokens.*1024"):
        tiny.score([random_ids(1025)])
    with pytest.raises(ValueError, match="temperature does not apply"):
        tiny.score("abc", temperature=0)


def test_a_small_kv_memory_slows_work_and_changes_nothing(tiny):
    prompts = [random_ids(1 + 3 * seed, seed % 3) for seed in range(20)]
    kinds = [{"seed": 1, "n": 9}, {"beam_width": 2}, {"temperature": 0}]
    with tiny_with_pages(10) as small:
        started = [small.submit(prompts, max_new_tokens=30, logprobs=True, **k) for k in kinds]
        assert small.score(prompts) == tiny.score(prompts)
        for kind, futures in zip(kinds, started, strict=True):
            found = [completion for future in futures for completion in future.result(60)]
            assert found == tiny.generate(prompts, max_new_tokens=30, logprobs=True, **kind)
        assert idle(small).pages == 10
        with pytest.raises(ValueError, match=r"176 tokens.*room for 160.*kv_memory"):
            small.generate([random_ids(100)], max_new_tokens=62)


@pytest.fixture
def saved(tiny, tmp_path):
    tiny.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("settings", [{}, {"quantize": "int8"}, {"backend": "torch"}], ids=str)
def test_a_nan_in_the_weights_is_an_error(saved, settings):
    tensors = safetensors.torch.load((saved / "model.safetensors").read_bytes())
    tensors[next(key for key in tensors if key.endswith("0.mlp.c_fc.weight"))][3, 5] = math.nan
    safetensors.torch.save_file(tensors, saved / "model.safetensors")
    with on_cpu(saved, **settings) as generator:
        for options in ({"temperature": 0}, {"top_p": 0.9}, {"beam_width": 2}, {"choices": ["a"]}):
            with pytest.raises(EngineError, match="NaN"):
                generator.generate("abc", **options)
        with pytest.raises(EngineError, match="NaN"):
            generator.score("abc")
        idle(generator)


def test_the_checkpoints_settings_fill_in_what_is_left_out(tiny, saved):
    settings = {"do_sample": True, "top_k": 3, "max_new_tokens": 7, "eos_token_id": TINY_END}
    (saved / "generation_config.json").write_text(json.dumps(settings))
    with on_cpu(saved) as generator:
        for given in ({}, {"top_k": 0}, {"max_new_tokens": 9}):
            whole = {"top_k": 3, "max_new_tokens": 7} | given
            assert generator.generate("a", seed=1, **given) == tiny.generate("a", seed=1, **whole)
        assert generator.beam_search("a") == tiny.beam_search("a", max_new_tokens=7)
