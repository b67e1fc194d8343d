"""These pass under tokenizers 0.x and 1.x alike, so they do not import transformers."""

import hashlib
import json

import pytest
import tokenizers
from conftest import GPT2, SMOLLM
from text.samples import hub_folder, texts, write_bert

from gpt3dist.errors import CheckpointError, EngineError
from gpt3dist.text import byte_tokenizer, load_tokenizer

SAMPLES = texts(100, ["<|endoftext|>", "<|im_end|>", "\x04", "\xa0"])


def digest(rows):
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("model", "expected"), [(GPT2, "133bc841b0c9ac13"), (SMOLLM, "19c6cd37975ec048")]
)
def test_ids_are_those_of_tokenizers_0_23(model, expected, tmp_path):
    load_tokenizer(hub_folder(model)).save(tmp_path)
    assert json.loads((tmp_path / "tokenizer.json").read_bytes())["version"] == "1.0"
    assert digest([*map(load_tokenizer(tmp_path).encode, SAMPLES)]) == expected


def test_vocabularies_without_a_description(tmp_path):
    bert = load_tokenizer(write_bert(tmp_path), add_tokens=["<x>"])
    assert bert.encode("The tides<x>") == [2, 5, 6, 12, 19]
    assert bert.decode([2, 5, 6, 12, 19], skip_special_tokens=False) == "[CLS] the tides<x>"
    assert byte_tokenizer().encode("é<|endoftext|>") == [195, 169, 256]


def test_a_description_in_any_key_order_and_with_dropout(tmp_path):
    published = json.loads((hub_folder(GPT2) / "tokenizer.json").read_bytes())
    expected = load_tokenizer(hub_folder(GPT2)).encode(" ".join(SAMPLES))
    published["model"]["dropout"] = 0.5
    (tmp_path / "tokenizer.json").write_text(json.dumps(published, sort_keys=True))
    assert load_tokenizer(tmp_path).encode(" ".join(SAMPLES)) == expected


def test_a_changed_library_is_not_blamed_on_the_files(tmp_path, monkeypatch):
    byte_tokenizer().save(tmp_path)
    monkeypatch.setattr(tokenizers, "Tokenizer", object)
    with pytest.raises(EngineError, match=f"tokenizers {tokenizers.__version__}") as caught:
        load_tokenizer(tmp_path)
    assert "Restore" not in str(caught.value)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "added_tokens.json"])
def test_deep_nesting_is_named(tmp_path, name):
    byte_tokenizer().save(tmp_path)
    (tmp_path / name).write_text('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(CheckpointError, match=f"{name}.* nested too deeply"):
        load_tokenizer(tmp_path)
