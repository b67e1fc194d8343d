"""Choices as token ids, their indices and exclusions, and searches that must find n results."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from generation.support import assert_joins, idle, on_cpu, preempt_at_random

import gpt3dist
from gpt3dist.generation.constraints import compile_constraint, compiler
from gpt3dist.generation.constraints.catalogue import Catalogue
from gpt3dist.generation.constraints.remaining import without_texts

END = 256


def paths(state, path=()):
    """Every entry that the state allows, with its counts checked on the way."""
    found = []
    for token in state.allowed().tolist():
        below = [path] if token == END else paths(state.advance(token), (*path, token))
        assert len(below) == state.capacity(token) > 0
        found += below
    assert len(found) == state.count
    return found


def test_the_trie_holds_exactly_the_entries_that_are_not_excluded():
    for seed in range(150):
        choose = random.Random(seed)
        count = choose.randint(1, 40)
        entries = [tuple(choose.choices([0, 5, 299], k=choose.randint(0, 4))) for _ in range(count)]
        whole = compile_constraint(None, 300, [END], choices=entries)
        exclude = choose.choices(range(count), k=choose.randint(0, count))
        left = set(entries) - {entries[index] for index in exclude}
        if not left:
            with pytest.raises(ValueError, match="exclude leaves none"):
                whole.without(exclude)
            continue
        state = whole.without(exclude)
        assert sorted(paths(state)) == sorted(left)
        assert sorted(paths(whole)) == sorted(set(entries))
        for entry in entries:
            index = entries.index(entry) if entry in left else None
            assert state.index_of(entry) == state.index_of((*entry, END)) == index


@pytest.mark.parametrize(
    "form",
    [list, np.array, torch.tensor, Catalogue, lambda x: [*np.array(x)], lambda x: ["ab", *x[1:]]],
)
@pytest.mark.parametrize("kind", [{"beam_width": 3}, {"seed": 1}])
def test_ids_give_what_their_strings_give(tiny, form, kind):
    texts = ["ab", "ac", "ab", "zz"]
    found = tiny.generate("?", choices=form([list(x.encode()) for x in texts]), n=3, **kind)
    assert found == tiny.generate("?", choices=texts, n=3, **kind)
    assert {(x.choice, x.text) for x in found} == {(0, "ab"), (1, "ac"), (3, "zz")}


def test_ids_need_no_tokenizer(tmp_path):
    gpt3dist.convert("random:tiny", tmp_path / "model")
    for file in (tmp_path / "model").iterdir():
        if file.name.startswith(("tokenizer", "vocab", "merges", "special")):
            file.unlink()
    with on_cpu(tmp_path / "model") as bare:
        assert bare.tokenizer is None
        found = bare.beam_search([[1]], choices=[[3, 4], [3], [5, 6]], n=3, stop_token_ids=[9])
    assert sorted(x.choice for x in found) == [0, 1, 2]


def test_an_entry_has_its_index_only_if_it_is_whole(tiny):
    found = tiny.beam_search("?", choices=["ab", "cde"], n=2, max_new_tokens=2)
    assert {(x.text, x.choice) for x in found} == {("ab", 0), ("cd", None)}
    assert list(tiny.stream_generate("?", choices=["b", "a"], exclude=[0]))[-1].choice == 1
    assert tiny.generate("?", max_new_tokens=1)[0].choice is None


@pytest.mark.parametrize("kind", [{"beam_width": 8}, {"seed": 3}])
def test_excluding_equals_leaving_out_and_compiles_nothing(tiny, monkeypatch, kind):
    entries = [str(number) for number in range(0, 900, 7)]
    prompts, seen = ["a", "b", "c"], [range(0, 129, 2), [], set(range(121))]
    expected = [
        (x.text, x.score)
        for prompt, gone in zip(prompts, seen, strict=True)
        for x in tiny.generate(
            prompt, choices=[x for i, x in enumerate(entries) if i not in gone], n=8, **kind
        )
    ]
    catalogue = Catalogue(entries)
    tiny.submit([], choices=catalogue)
    monkeypatch.setattr(compiler, "_caches", {})
    monkeypatch.delattr(compiler, "compile_choices")
    found = tiny.generate(prompts, choices=catalogue, exclude=seen, n=8, **kind)
    assert [(x.text, x.score) for x in found] == expected
    assert all(entries[x.choice] == x.text for x in found)
    shared = tiny.generate(prompts, choices=catalogue, exclude=np.arange(121), n=8, **kind)
    assert sorted(x.choice for x in shared) == sorted([*range(121, 129)] * 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"choices": [[1, -100]]}, "no padding"),
        ({"choices": np.array([[1, 2**40]])}, "integers from 0"),
        ({"choices": [[1.5]]}, "integers from 0"),
        ({"choices": np.ones((2, 2))}, "integer ids, not float64"),
        ({"choices": [1, 2]}, "strings or lists of token ids, not int"),
        ({"choices": [[9999]]}, "holds 9999, but the vocabulary"),
        ({"choices": [[1, END]]}, "holds the end token"),
        ({"exclude": [0]}, "exclude needs choices"),
        ({"choices": ["a"], "exclude": [1]}, "only 1 choices"),
        ({"choices": ["a"], "exclude": [-1]}, "exclude must"),
        ({"choices": ["a"], "exclude": ["a"]}, "exclude must"),
        ({"choices": ["a", "b"], "exclude": [[0], [1]]}, "2 lists for 1 prompts"),
        ({"choices": ["a", "b"], "exclude": [[0]], "n": 2}, "cannot exceed the 1 distinct"),
    ],
)
def test_a_bad_catalogue_names_its_cause(tiny, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        tiny.generate("?", **options)


def test_catalogue_files(tmp_path):
    ids = [[1, 2], [3, 4]]
    np.save(tmp_path / "a.npy", np.array(ids, np.uint16, order="F"))
    (tmp_path / "a.json").write_text(json.dumps(ids))
    (tmp_path / "a.jsonl").write_text("[1, 2]\n\n[3, 4]")
    (tmp_path / "a.txt").write_bytes("\ufeff a\r\n\r\nb\r\n".encode())
    assert [list(Catalogue.read(tmp_path / f"a.{x}")) for x in ("npy", "json", "jsonl")] == [
        ids
    ] * 3
    assert list(Catalogue.read(tmp_path / "a.txt")) == [" a", "b"]
    np.save(tmp_path / "b.npy", np.array([[1], [2, 3]], object))
    with pytest.raises(ValueError, match=r"b\.npy cannot be read"):
        Catalogue.read(tmp_path / "b.npy")


def test_choices_are_ranked_by_plain_probability_unless_a_penalty_is_given(gpt2):
    options = {"choices": [" New York City", " Paris"], "n": 2, "logprobs": True}
    best, _ = gpt2.beam_search("The capital of France is", **options)
    assert (best.text, best.score) == (" Paris", pytest.approx(sum(best.logprobs), abs=1e-4))
    best, _ = gpt2.beam_search("The capital of France is", length_penalty=1, **options)
    assert best.text == " New York City"


def test_a_search_of_choices_returns_n_if_they_exist(tiny):
    for seed in range(40):
        choose = random.Random(seed)
        entries = {"".join(choose.choices("ab", k=choose.randint(0, 5))) for _ in range(12)}
        n, early = choose.randint(1, 12), choose.choice([True, False, "never"])
        found = tiny.beam_search([[seed]], choices=entries, beam_width=n, n=n, early_stopping=early)
        assert len({x.text for x in found} & entries) == len(found) == min(n, len(entries))


@pytest.mark.parametrize("chance", [0, 0.2])
def test_a_search_of_a_pattern_returns_n_if_they_exist(gpt2, monkeypatch, chance):
    """The tokenizations of " yes" alone fill the beam."""
    preempt_at_random(monkeypatch, chance)
    texts, prompt = [" qz", " yes", " zxq"], "Is it raining? I think"
    options = {"regex": "|".join(texts), "logprobs": True}
    for n in (2, 3, 4):
        found = gpt2.beam_search(prompt, beam_width=n, n=n, **options)
        assert len({x.text for x in found} & {*texts}) == len(found) == min(n, 3)
        assert found == sorted(found, key=lambda beam: -beam.score)
    start = gpt2.encode(prompt)
    for beam, scored in zip(found, gpt2.score([start + x.tokens for x in found]), strict=True):
        assert beam.logprobs == scored.logprobs[len(start) - 1 :]
    chunks = list(gpt2.stream_generate(prompt, beam_width=4, n=4, **options))
    assert_joins([chunk for chunk in chunks if chunk.sample == 0], found[0])
    idle(gpt2)


def test_what_remains_of_a_grammar_is_its_other_texts_with_no_dead_end(gpt2):
    def texts_of(state, text=b""):
        tokens = np.unpackbits(state.mask().view(np.uint8), bitorder="little").nonzero()[0].tolist()
        assert tokens
        for token in tokens:
            yield from (
                [text] if token == end else texts_of(state.advance(token), text + piece(token))
            )

    end, piece = gpt2.tokenizer.eos_id, gpt2.tokenizer.piece
    words = [b"", b"the", b"then", b"that", "é".encode()]
    grammar = compile_constraint(gpt2.tokenizer, 50257, [end], regex="(the|then|that|é)?")
    for count in range(1, 6):
        for found in itertools.combinations(words, count):
            rest = without_texts(grammar, found, gpt2.tokenizer, [end])
            assert (set(texts_of(rest)) if rest else set()) == {*words} - {*found}
    long = compile_constraint(gpt2.tokenizer, 50257, [end], regex="q{1500}")
    assert without_texts(long, [b"q" * 1500], gpt2.tokenizer, [end]) is None
