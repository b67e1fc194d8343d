import functools
import gc
import json
import random
import re
import subprocess
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import GPT2
from text.samples import hub_folder, texts, write_bert, write_sentencepiece

from gpt3dist.generation.constraints import compile_constraint, compiler
from gpt3dist.text import Detokenizer, byte_tokenizer, load_tokenizer

BYTES = byte_tokenizer()
END = 256


@pytest.fixture(scope="module", params=["gpt2", "sentencepiece", "bytes"])
def tokenizer(request, tmp_path_factory):
    if request.param == "sentencepiece":
        return load_tokenizer(write_sentencepiece(tmp_path_factory.mktemp("tokenizer")))
    return load_tokenizer(hub_folder(GPT2)) if request.param == "gpt2" else BYTES


def start(tokenizer, **option):
    return compile_constraint(tokenizer, tokenizer.vocab_size + 47, [tokenizer.eos_id], **option)


def next_ids(state):
    assert (state.allowed() is None) != (state.mask() is None)
    if state.mask() is None:
        return state.allowed().tolist()
    return np.unpackbits(state.mask().view(np.uint8), bitorder="little").nonzero()[0].tolist()


def paths(state, end):
    """Every sequence that choices allow, checking the counts on the way."""
    found = []
    for token in next_ids(state):
        rest = [[]] if token == end else paths(state.advance(token), end)
        assert state.capacity(token) == len(rest)
        found += [[token, *path] for path in rest]
    assert state.count == len(found)
    return found


def continuation(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer, tokenizer.encode("the"))
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


def walk(tokenizer, state, rng):
    tokens = []
    while tokenizer.eos_id not in tokens:
        tokens.append(rng.choice(next_ids(state)))
        state = state.advance(tokens[-1])
    return continuation(tokenizer, tokens)


def test_each_distinct_choice_has_exactly_one_path(tokenizer):
    choices = texts(300, ["<|endoftext|>", "</s>", "▁"])
    choices += [choice[: len(choice) // 2] for choice in choices] + ["", "the", " the", "the"]
    found = paths(start(tokenizer, choices=choices), tokenizer.eos_id)
    assert sorted(continuation(tokenizer, path) for path in found) == sorted(set(choices))


def test_choices_use_the_usual_tokens(tokenizer):
    (path,) = paths(start(tokenizer, choices=[" went out again"]), tokenizer.eos_id)
    assert tokenizer.encode("the") + path[:-1] == tokenizer.encode("the went out again")


def test_many_choices_span_batches():
    choices = [str(n * n) for n in range(9000)]
    found = paths(start(BYTES, choices=choices), END)
    assert sorted(map(BYTES.decode, found)) == sorted(choices)


def test_choices_avoid_end_tokens_and_end_on_the_first():
    gpt2 = load_tokenizer(hub_folder(GPT2))
    (tide,) = gpt2.encode(" tide")
    state = compile_constraint(gpt2, 50257, [gpt2.eos_id, tide], choices=["the tide", "the"])
    found = paths(state, gpt2.eos_id)
    assert sorted(map(gpt2.decode, found)) == ["the", "the tide"]
    assert not any(tide in path for path in found)
    with pytest.raises(ValueError, match=r"choices: 'a\.b' cannot be spelled"):
        compile_constraint(BYTES, 257, [END, ord(".")], choices=["a", "a.b"])


def test_a_choice_that_a_lossy_tokenizer_cannot_spell(tmp_path):
    bert = load_tokenizer(write_bert(tmp_path))
    found = paths(start(bert, choices=["潮水", " the tides"]), bert.eos_id)
    assert {continuation(bert, path) for path in found} == {"潮水", " the tides"}
    with pytest.raises(ValueError, match="' The'"):
        start(bert, choices=[" The"])


@pytest.mark.parametrize("option", [{"choices": ["a", "ab", "c"]}, {"regex": "ab?|c"}])
def test_states_are_immutable(option):
    state = start(BYTES, **option)
    a, c = state.advance(97), state.advance(99)
    assert next_ids(a.advance(98)) == next_ids(c) == [END]
    assert (next_ids(a), next_ids(state)) == ([98, END], [97, 99])
    for token in (98, END, 5000, -1):
        with pytest.raises(ValueError, match=f"Token {token} "):
            state.advance(token)
    array = state.mask() if state.allowed() is None else state.allowed()
    assert array.dtype == np.int32 and not array.flags.writeable


@pytest.mark.parametrize("pattern", [r"\d{1,3}(\.\d\d)?", " (潮水|😀){1,3}/\n?", '"[^"]{0,9}"', ""])
def test_random_walks_match_the_regex(tokenizer, pattern):
    rng = random.Random(0)
    for _ in range(10):
        assert re.fullmatch(pattern, walk(tokenizer, start(tokenizer, regex=pattern), rng))


def test_a_mask_holds_exactly_the_tokens_that_fit(tokenizer):
    words = [b" the tide", b" then", b"out"]
    state = start(tokenizer, regex=b"|".join(words).decode())
    assert len(state.mask()) == -(-(tokenizer.vocab_size + 47) // 32)
    assert next_ids(state) == [
        token
        for token, piece in enumerate(tokenizer.pieces)
        if piece and any(word.startswith(piece) for word in words)
    ]


def test_every_end_id_is_allowed_only_where_the_text_is_complete():
    ends = [ord("c"), END, 290]
    state = compile_constraint(BYTES, 300, ends, regex="[a-c]+")
    assert next_ids(state) == [97, 98]
    assert next_ids(state.advance(97)) == [97, 98, *ends]
    with pytest.raises(ValueError, match="regex needs an end token"):
        compile_constraint(BYTES, 300, ends, regex="ac").advance(97).mask()


def test_random_walks_match_the_schema(tokenizer):
    properties = {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["潮", None]}, "maxItems": 2},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    state = start(tokenizer, json_schema=schema | {"additionalProperties": False})
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda n: walk(tokenizer, state, random.Random(n)), range(10)))
    for value in map(json.loads, results):
        assert list(value) == list(properties)
        assert len(value["name"]) <= 8 and 3 <= value["age"] <= 120
        assert len(value["tags"]) <= 2 and set(value["tags"]) <= {"潮", None}


def test_the_cache_hits_and_never_goes_stale():
    choices, schema = ["a", "b"], {"const": 1}
    first, second = start(BYTES, choices=choices), start(BYTES, json_schema=schema)
    assert start(BYTES, choices=("a", "b")) is first
    assert start(BYTES, json_schema={"const": 1}) is second
    choices[1], schema["const"] = "c", 2
    assert next_ids(start(BYTES, choices=choices)) == list(b"ac")
    assert next_ids(start(BYTES, json_schema=schema)) == list(b"2")
    assert next_ids(compile_constraint(BYTES, 304, [0], choices=["a", "b"]).advance(97)) == [0]


def test_the_cache_lets_go_of_a_tokenizer():
    tokenizer = byte_tokenizer()
    start(tokenizer, regex="a")
    trie = weakref.ref(start(tokenizer, choices=["a"]).trie)
    del tokenizer
    gc.collect()
    assert trie() is None


def chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({}, "one of choices, regex and json_schema"),
        ({"regex": "a", "choices": ["a"]}, "not choices and regex"),
        ({"choices": []}, "choices must hold 1 to"),
        ({"choices": "abc"}, "choices must be a list"),
        ({"choices": ["a", 1]}, "choices must hold strings"),
        ({"choices": ["a", "\ud800"]}, r"choices\[1\] holds a lone surrogate"),
        ({"choices": ["a" * 20000]}, "choices may have"),
        ({"regex": 1}, "regex must be a string"),
        ({"regex": "("}, "regex .* unclosed group$"),
        ({"regex": "(?=a)b"}, "regex .* look-around"),
        ({"regex": r"[^\s\S]"}, "regex .* no text"),
        ({"regex": "a" * 70000}, "regex is longer"),
        ({"json_schema": "{"}, "json_schema is not a JSON object"),
        ({"json_schema": '{"maximum": 1e9999999}'}, "json_schema has a number that is too large"),
        ({"json_schema": "[" * 50_000}, "json_schema is nested too deeply"),
        ({"json_schema": "[]"}, "json_schema is not a JSON object"),
        ({"json_schema": {"const": {1}}}, "json_schema cannot be written"),
        ({"json_schema": {"type": "float"}}, "json_schema .* float$"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema .*uniqueItems"),
        ({"json_schema": chain(3000)}, "json_schema is too complex"),
    ],
)
def test_a_bad_option_is_named(option, message):
    with pytest.raises((TypeError, ValueError), match=message):
        start(BYTES, **option)


def test_a_huge_repetition_is_not_spelled_out():
    state = start(BYTES, regex="[bc](a{1000}){1000}{1000}")
    assert next_ids(state.advance(98).advance(97)) == [97]


def test_no_end_token():
    with pytest.raises(ValueError, match="choices needs an end token"):
        compile_constraint(BYTES, 257, [], choices=["a"])


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [1, 1234567890123456789]},
        {"const": {"id": [-(2**53) - 1]}},
        {"properties": {"default": {"type": "integer", "minimum": 1234567890123456789}}},
        {"type": "integer", "exclusiveMinimum": 2**53},
        '{"const": 0.12345678901234567890}',
        '{"anyOf": [{"const": 1e400}]}',
    ],
)
def test_a_number_that_a_double_cannot_hold_is_refused(schema):
    with pytest.raises(ValueError, match=r"json_schema has .* cannot be matched exactly"):
        start(BYTES, json_schema=schema)


@pytest.mark.parametrize(
    ("bounds", "inside", "excluded"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"exclusiveMinimum": 1, "exclusiveMaximum": 1.5}, "1.25", "1"),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, "-1.5", "-1"),
    ],
)
def test_a_narrow_range_keeps_its_excluded_integer_out(bounds, inside, excluded):
    state = start(BYTES, json_schema={"type": "number", **bounds})

    def spell(text):
        functools.reduce(lambda at, token: at.advance(token), [*text.encode(), END], state)

    spell(inside)
    with pytest.raises(ValueError, match="does not continue"):
        spell(excluded)


def test_numbers_that_can_be_matched_are_exact():
    numbers = [2**53, -(2**60), 0.1, 1e-7]
    state = start(BYTES, json_schema={"const": numbers, "examples": [2**70 + 1]})
    assert json.loads(walk(BYTES, state, random.Random(0))) == numbers
    limit = 2**60 + 255  # a double would round it up
    state = start(BYTES, json_schema={"type": "integer", "minimum": 0, "maximum": limit})
    with pytest.raises(ValueError, match="does not continue"):
        functools.reduce(
            lambda at, token: at.advance(token), [*str(limit + 1).encode(), END], state
        )


def test_alternating_constraints_compile_once_and_memory_is_bounded(monkeypatch):
    tokenizer, lists = byte_tokenizer(), [(str(n),) for n in range(100)]
    first = [start(tokenizer, choices=choices) for choices in lists]
    assert all(start(tokenizer, choices=c) is old for c, old in zip(lists, first, strict=True))

    tokenizer = byte_tokenizer()
    monkeypatch.setattr(compiler, "CACHE_BYTES", 90 * first[-1].nbytes)
    tries = [weakref.ref(start(tokenizer, choices=choices).trie) for choices in lists]
    assert sum(trie() is not None for trie in tries) <= 90 + 8
    hits = [start(tokenizer, choices=c).trie is old() for c, old in zip(lists, tries, strict=True)]
    assert sum(hits) > 50


def test_a_grammar_is_tried_in_another_process_only_once(monkeypatch):
    start(byte_tokenizer(), regex="once")
    monkeypatch.delattr(subprocess, "run")
    assert next_ids(start(byte_tokenizer(), regex="once")) == [ord("o")]
