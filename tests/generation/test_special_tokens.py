"""Special tokens in stop strings, constraints and results."""

import json
import random
import re

import numpy as np
import pytest
from conftest import GPT2, SMOLLM, TINY
from text.samples import hub_folder, write_sentencepiece

from gpt3dist import Generator
from gpt3dist.generation.constraints import compile_constraint
from gpt3dist.generation.options import make_options
from gpt3dist.generation.sampling_params import ModelFacts, SamplingParams
from gpt3dist.generation.stopping import StopStrings, TextStream
from gpt3dist.text import Detokenizer, byte_tokenizer, load_tokenizer

SPECIAL = [*(f"<{level}_{n}>" for level in "ab" for n in range(4)), "<|turn|>", "[SEP]", "item7"]
CATALOGUE = [f"<a_{n % 4}><b_{n // 2}>" for n in range(8)]
PATTERNS = [
    r"<a_\d+><b_\d+>",
    r"(<[a-z]_[0-9]>){2}",
    r"(?P<s><a_(1|2)>)\[SEP\]item7",
    "|".join(map(re.escape, CATALOGUE)),
    r"<\|turn\|>",
]


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalogue")
    byte_tokenizer().save(folder)
    load_tokenizer(folder, add_tokens=SPECIAL).save(folder)
    with Generator(TINY, device="cpu", tokenizer=folder, threads=1) as generator:
        yield generator


@pytest.fixture(scope="module", params=["gpt2", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    if request.param == "gpt2":
        return load_tokenizer(hub_folder(GPT2), add_tokens=SPECIAL)
    return load_tokenizer(write_sentencepiece(tmp_path_factory.mktemp("spm")), add_tokens=SPECIAL)


def next_ids(state):
    return np.unpackbits(state.mask().view(np.uint8), bitorder="little").nonzero()[0].tolist()


def walks(tokenizer, count=12, **option):
    """Random paths through a grammar, without their end token."""
    rng = random.Random(0)
    start = compile_constraint(tokenizer, tokenizer.vocab_size, [tokenizer.eos_id], **option)
    for _ in range(count):
        state, tokens = start, []
        while (token := rng.choice(next_ids(state))) != tokenizer.eos_id:
            state = state.advance(token)
            tokens.append(token)
        yield tokens, b"".join(map(tokenizer.spelling, tokens)).decode()


@pytest.mark.parametrize("how", [{"beam_width": 8}, {"seed": 1}])
def test_choices_get_the_tokens_of_encode(generator, how):
    results = generator.generate("x", choices=CATALOGUE, n=8, **how)
    assert sorted(result.text for result in results) == sorted(CATALOGUE)
    assert all(result.tokens[:-1] == generator.encode(result.text) for result in results)


def test_beams_under_a_regex_tell_special_tokens_apart(generator):
    results = generator.beam_search("x", regex=PATTERNS[0], beam_width=16, n=16)
    assert len({result.text for result in results}) == 16
    assert all(result.tokens[:-1] == generator.encode(result.text) for result in results)


def test_choices_mix_text_and_special_tokens(tokenizer):
    state = compile_constraint(tokenizer, 10**5, [tokenizer.eos_id], choices=[" the <a_1> tide"])
    for token in tokenizer.encode("the the <a_1> tide")[len(tokenizer.encode("the")) :]:
        state = state.advance(token)
    assert state.allowed().tolist() == [tokenizer.eos_id]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_regex_never_spells_a_name_in_letters(tokenizer, pattern):
    for tokens, text in walks(tokenizer, regex=pattern):
        assert re.fullmatch(pattern, text) and tokens == tokenizer.encode(text, special=False)


def test_a_regex_keeps_its_other_texts(tokenizer):
    pattern = r"Item: (<a_1>|<none>|<(b_2|x)>)"
    found = {text: tokens for tokens, text in walks(tokenizer, 80, regex=pattern)}
    assert found.keys() == {f"Item: <{name}>" for name in ("a_1", "none", "b_2", "x")}
    assert found["Item: <a_1>"][-1] == tokenizer.token_id("<a_1>")


@pytest.mark.parametrize("value", [{"enum": CATALOGUE}, {"type": "string", "pattern": r"^<a_\d>$"}])
def test_a_schema_names_special_tokens_too(tokenizer, value):
    for tokens, text in walks(
        tokenizer, json_schema={"type": "array", "items": value, "maxItems": 1}
    ):
        names = re.findall("<.*?>", "".join(json.loads(text)))
        assert [
            tokenizer.special_tokens[t] for t in tokens if t in tokenizer.special_tokens
        ] == names


@pytest.mark.parametrize("pattern", [".*", "[^<]*", "<[^>]+>"])
def test_free_text_has_no_special_tokens(tokenizer, pattern):
    state = compile_constraint(tokenizer, tokenizer.vocab_size, [tokenizer.eos_id], regex=pattern)
    assert tokenizer.special_tokens.keys() & next_ids(state) <= {tokenizer.eos_id}


def test_a_stop_string_that_is_a_special_token(plain):
    smollm = plain(SMOLLM)
    ask = {"chat": True, "temperature": 0, "max_new_tokens": 24}
    [ended] = smollm.generate("What is 2+2? Answer briefly.", **ask)
    [stopped] = smollm.generate(
        "What is 2+2? Answer briefly.", ignore_eos=True, stop="<|im_end|>", **ask
    )
    assert (ended.finish_reason, stopped.finish_reason) == ("eos", "stop")
    assert (stopped.tokens, stopped.text) == (ended.tokens, ended.text)


@pytest.mark.parametrize(
    ("generated", "stop", "skip", "text", "stops"),
    [
        ("x<|turn|>me<|turn|>user?", "<|turn|>user", True, "xme", True),
        ("x<|turn|>me<|turn|>user?", "<|turn|>user", False, "x<|turn|>me", True),
        ("x<a_1>y<|turn|>z", "<|", True, "xy", True),
        ("x<|turn|>us", "<|turn|>user", True, "xus", False),
        ("x<|turn|>y", "turn", True, "xy", False),
        ("x<|turn|>y", "turn", False, "x<|", True),
        ("ax<a_1>yb", "xy", True, "a", True),
    ],
)
def test_stop_strings_around_special_tokens(generator, generated, stop, skip, text, stops):
    tokenizer, tail, sent = generator.tokenizer, b"", ""
    finder = StopStrings([stop], tokenizer, skip)
    stream = TextStream(Detokenizer(tokenizer, [97], skip_special_tokens=skip), finder)
    for token in tokenizer.encode(generated):
        if (tail := finder.advance(tail, token)) is None:
            break
        sent += stream.push([token], last=False)
    sent += stream.push([token] if tail is None else [], last=True)
    assert (sent, tail is None) == (text, stops)


def test_their_text_can_be_kept(generator):
    ask = {"suppress_tokens": range(257), "max_new_tokens": 5, "seed": 1}
    [kept] = generator.generate("x", skip_special_tokens=False, **ask)
    assert generator.encode(kept.text) == kept.tokens
    chunks = generator.stream_generate("x", skip_special_tokens=False, **ask)
    assert "".join(chunk.text for chunk in chunks) == kept.text
    assert generator.generate("x", **ask)[0].text == ""


def test_choices_close_with_the_token_that_ends_a_reply(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"
    byte_tokenizer().save(tmp_path)
    tokenizer = load_tokenizer(tmp_path, add_tokens=["<|turn|>"], chat_template=template)
    for known, end in ((tokenizer, 257), (byte_tokenizer(258), 256)):
        facts = ModelFacts(258, 64, (0, 256, 257), None, {}, known)
        state = SamplingParams(make_options({"choices": ["a"]}, {}), facts).constraint
        assert state.advance(97).allowed().tolist() == [end]


def test_a_chat_ends_at_a_token_that_only_its_template_names(tmp_path):
    byte_tokenizer().save(tmp_path)
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>\n{% endfor %}"
    tokenizer = load_tokenizer(tmp_path, add_tokens=["<|turn|>"], chat_template=turns)
    turn = tokenizer.token_id("<|turn|>")
    tokenizer.save(tmp_path / "chat")
    ask = {"logit_bias": {turn: 100}, "max_new_tokens": 3}
    with Generator("random:tiny", tokenizer=tmp_path / "chat", threads=1) as generator:
        [reply] = generator.generate("Hi", chat=True, **ask)
        assert (reply.tokens, reply.finish_reason) == ([turn], "eos")
        assert generator.generate("Hi", chat=True, choices=["a"])[0].tokens == [ord("a"), turn]
        for others in ({}, {"chat": True, "ignore_eos": True}):
            assert generator.generate("Hi", **others, **ask)[0].tokens == [turn] * 3
