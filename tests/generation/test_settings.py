"""A checkpoint's generation settings, the bans among them, and other libraries' option names."""

import contextlib
import inspect
import json
import random
import re

import pytest
import torch
import transformers
from conftest import GPT2, SMOLLM
from generation.support import on_cpu, tiny_with_pages
from text.samples import hub_folder

from gpt3dist.checkpoint import generation_settings, open_checkpoint
from gpt3dist.errors import CheckpointError
from gpt3dist.generation.bans import BadWords, PieceIndex
from gpt3dist.generation.options import OPTIONS, OTHERS_NAMES, make_options
from gpt3dist.generation.step import ints
from gpt3dist.text import load_tokenizer

PROMPT = [3, 1, 4, 1, 5]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    shape = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 64, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=24, bos_token_id=0, eos_token_id=0, **shape)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture
def opened(model, tmp_path):
    @contextlib.contextmanager
    def opened(**settings):
        model.save_pretrained(tmp_path / "model")
        (tmp_path / "model/generation_config.json").write_text(json.dumps(settings))
        with on_cpu(tmp_path / "model", threads=1) as generator:
            yield generator

    return opened


def defaults(**settings):
    return generation_settings.generation_fields(settings, 24)["generation"]


def test_every_key_of_transformers_is_classified():
    source = inspect.getsource(transformers.GenerationConfig.__init__)
    keys = {*vars(transformers.GenerationConfig()), *re.findall(r'kwargs\.pop\("(\w+)"', source)}
    kinds = (
        generation_settings.HONOURED,
        generation_settings.UNSUPPORTED,
        generation_settings.HARMLESS,
    )
    assert {key for key in keys if sum(key in kind for kind in kinds) != 1} == set()


def test_transformers_defaults_and_private_notes_ask_for_nothing():
    usual = transformers.GenerationConfig._get_default_generation_params()
    options = defaults(**usual, my_notes={"a": 1}) | {"temperature": 1}
    assert make_options({}, options) == make_options({"top_k": 50}, {})


@pytest.mark.parametrize("beams", [1, 3])
def test_bans_and_beams_match_transformers(opened, model, tmp_path, beams):
    def theirs(**settings):
        config = transformers.GenerationConfig(max_new_tokens=20, eos_token_id=0, **settings)
        return model.generate(torch.tensor([PROMPT]), config)[0, len(PROMPT) :].tolist()

    settings = {"do_sample": False, "num_beams": beams, "min_new_tokens": 12}
    seen = [free := theirs(**settings)]
    settings["begin_suppress_tokens"] = free[:1]
    seen.append(theirs(**settings))
    settings["suppress_tokens"] = [seen[-1][1], 9999]
    seen.append(theirs(**settings))
    settings["bad_words_ids"] = [[0], [PROMPT[-1], seen[-1][0]], seen[-1][2:5], seen[-1][8:9]]
    seen.append(theirs(**settings))
    assert len(set(map(tuple, seen))) == 4
    with opened(**settings, max_new_tokens=20) as generator:
        assert generator.generate(PROMPT)[0].tokens == seen[-1]
        without = ["bad_words_ids", "suppress_tokens"]
        assert generator.generate(PROMPT, ignore_settings=without)[0].tokens == seen[1]
        generator.save_pretrained(tmp_path / "out")
        assert open_checkpoint(tmp_path / "out").generation == generator.checkpoint.generation


def test_a_model_with_an_unsupported_setting_stays_usable(opened, tmp_path):
    with opened(do_sample=True, typical_p=0.5) as generator:
        with pytest.raises(ValueError, match=r"typical_p=0\.5.* ignore_settings 'typical_p'"):
            generator.generate(PROMPT)
        for way in ({"ignore_settings": "typical_p"}, {"temperature": 0}, {"beam_width": 2}):
            assert generator.generate(PROMPT, max_new_tokens=2, **way)[0].tokens
        assert len(generator.score(PROMPT)[0].logprobs) == 4
        generator.save_pretrained(tmp_path / "out")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").typical_p == 0.5


@pytest.mark.parametrize("name", generation_settings.UNSUPPORTED)
def test_each_unsupported_setting_is_refused_by_name(name):
    settings, refusals = defaults(**{name: 7}), []
    for request in ({}, {"beam_width": 2}):
        try:
            make_options(request, settings)
        except ValueError as error:
            refusals.append(str(error))
        make_options(request | {"ignore_settings": "unsupported"}, settings)
    assert refusals and all(f"{name}=7" in refusal for refusal in refusals)


@pytest.mark.parametrize("value", ["a", [["a"]], [[[1]]], {"a": 1}])
@pytest.mark.parametrize("name", ["bad_words_ids", "suppress_tokens", "eos_token_id"])
def test_malformed_ids_are_named(name, value):
    with pytest.raises(CheckpointError, match=name):
        defaults(**{name: value})


def test_a_bad_word_is_banned_in_every_tokenization():
    gpt2, rng = load_tokenizer(hub_folder(GPT2)), random.Random(0)
    words = ["Paris", " the end", "é", "aa"]
    bans = BadWords([], words, gpt2, PieceIndex(gpt2, gpt2.vocab_size))
    for text in ["", "P", "a Par", "of the", "the e", "a"]:
        ids = ints(token for char in text for token in gpt2.encode(char))
        ids += ints(rng.choice([[], [gpt2.token_id("Ã")]]))
        before = b"".join(map(gpt2.piece, ids))
        texts = enumerate(before + piece for piece in gpt2.pieces)
        expected = {token for token, data in texts if any(w.encode() in data for w in words)}
        assert {*bans.always, *bans.after(ids, ids)} == expected


def test_bad_words_do_not_appear(plain):
    smollm, ask = plain(SMOLLM), {"temperature": 0, "max_new_tokens": 6}
    assert "Paris" in smollm.generate("The capital of France is", **ask)[0].text
    assert (
        "Paris" not in smollm.generate("The capital of France is", bad_words="Paris", **ask)[0].text
    )
    closed = "<|im_start|>assistant\nYes.<|im_end|>\n"
    assert smollm.generate(closed, **ask)[0].tokens[0] == 1
    assert smollm.generate(closed, bad_words=["<|im_start|>"], **ask)[0].tokens[0] != 1


@pytest.mark.parametrize("words", [[5], [""], [[]], [[10**6]], [[1.5]], ["a" * 200]])
def test_malformed_bad_words_are_named(tiny, words):
    with pytest.raises((TypeError, ValueError), match=r"^bad_words"):
        tiny.generate("a", bad_words=words)


def test_other_libraries_names_get_their_hint(tiny):
    assert {ours for ours, _ in OTHERS_NAMES.values()} <= OPTIONS.keys()
    hints = {"do_sample": "temperature", "num_beams": "beam_width", "num_return_sequences": "n"}
    hints |= dict.fromkeys(("max_length", "tokens_to_generate"), "max_new_tokens")
    for theirs, ours in (hints | {"stop_strings": "stop"}).items():
        with pytest.raises(TypeError, match=rf"'{theirs}'; use {ours}\b"):
            tiny.generate("a", **{theirs: 1})


def test_no_default_cuts_a_grammar_short(tiny):
    [result] = tiny.generate("a", regex="[ab]{100}")
    assert (len(result.text), result.finish_reason) == (100, "eos")
    with tiny_with_pages(10) as cramped:
        assert cramped.generate("a", regex="[ab]{100}")[0].finish_reason == "eos"


def test_a_batch_of_one_streams(tiny):
    [expected] = tiny.generate([46, 181], temperature=0)
    for prompt in (torch.tensor([[46, 181]]), torch.tensor([46, 181]), [[46, 181]]):
        chunks = tiny.stream_generate(prompt, temperature=0)
        assert [token for chunk in chunks for token in chunk.tokens] == expected.tokens
        assert tiny.encode(prompt) == [46, 181]
    with pytest.raises(ValueError, match="one prompt, not 2"):
        tiny.stream_generate(torch.tensor([[1], [2]]))


def test_a_finished_conversation_is_scored_as_transformers_renders_it(plain):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]
    theirs = transformers.AutoTokenizer.from_pretrained(hub_folder(SMOLLM))
    assert plain(SMOLLM).score(messages)[0].tokens == theirs.apply_chat_template(messages).input_ids


@pytest.mark.parametrize("option", ["json_schema", "stop", "bad_words", "top_k", "choices", None])
def test_deep_nesting_is_one_line(tiny, option):
    nested = []
    for _ in range(5000):
        nested = [nested]
    call = {option: {"a": nested} if option == "json_schema" else nested} if option else {}
    with pytest.raises((TypeError, ValueError), match=option or "nested too deeply") as caught:
        tiny.generate("a" if option else [{"role": "user", "content": nested}], **call)
    assert len(str(caught.value)) < 120
