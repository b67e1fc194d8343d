"""The keys of tokenizer_config.json."""

import inspect
import json
import re

import pytest
import transformers
from conftest import GPT2, TINY
from text.samples import hub_folder, texts, write_bert, write_sentencepiece
from transformers import AutoTokenizer

from gpt3dist.errors import CheckpointError
from gpt3dist.text import load_tokenizer, settings

CLASSES = ["GPT2", "GPTNeoX", "CodeGen", "Qwen2", "Llama", "CodeLlama", "Gemma", "Bert"]
# Objects that transformers passes between its own methods, and never saves.
INTERNAL = {"self", "args", "kwargs", "tokenizer", "tokenizer_object", "post_processor"}
INTERNAL |= {"tokenizer_padding", "tokenizer_truncation"}


def configure(folder, **options):
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


def with_gpt2(folder, *files):
    for file in files:
        (folder / file).symlink_to(hub_folder(GPT2) / file)
    return folder


def test_every_key_of_transformers_is_classified():
    classes = [getattr(transformers, f"{name}Tokenizer") for name in CLASSES]
    classes += [transformers.SentencePieceBackend, transformers.PythonBackend]
    keys = set()
    bases = {base for model in classes for base in model.__mro__[:-1]}
    for cls in (base for base in bases if "__init__" in vars(base)):
        keys |= inspect.signature(cls.__init__).parameters.keys()
        source = inspect.getsource(cls.__init__)
        keys |= set(re.findall(r'kwargs\.(?:pop|get|setdefault)\(\s*"([a-z]\w+)"', source))
    kinds = settings.HONOURED, settings.UNSUPPORTED, settings.HARMLESS
    assert len(keys) > 50
    unknown = {key for key in keys - INTERNAL if sum(key in kind for kind in kinds) != 1}
    assert {key for key in unknown if not key.endswith("_token")} == set()


@pytest.mark.parametrize(
    ("files", "options"),
    [
        (["vocab.json", "merges.txt"], {"add_eos_token": True}),
        (["tokenizer.json"], {"add_prefix_space": True}),
        (
            ["tokenizer.json"],
            {
                "added_tokens_decoder": {
                    50256: {"content": "<|endoftext|>", "special": True, "lstrip": True}
                }
            },
        ),
        (["tokenizer.json"], {"split_special_tokens": True}),
        (["tokenizer.json"], {"image_token": "<img>", "my_notes": {"a": "<b>"}}),
        (
            ["tokenizer.json"],
            {"pad_token": {"__type": "AddedToken", "content": "<img>", "rstrip": True}},
        ),
    ],
)
def test_settings_match_transformers_and_survive_saving(tmp_path, files, options):
    configure(with_gpt2(tmp_path, *files), tokenizer_class="GPT2Tokenizer", **options)
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    ours.save(tmp_path / "out")
    samples = texts(40, ["<img>", "<b>", "<|endoftext|>"])
    expected = [*map(theirs.encode, samples)]
    assert expected != [*map(load_tokenizer(hub_folder(GPT2)).encode, samples)]
    for tokenizer in (ours, load_tokenizer(tmp_path / "out")):
        assert [*map(tokenizer.encode, samples)] == expected


def test_wordpiece_settings_match_transformers(tmp_path):
    options = {"strip_accents": False, "tokenize_chinese_chars": False}
    configure(write_bert(tmp_path), tokenizer_class="BertTokenizer", **options)
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode("Café 潮水 the") == theirs.encode("Café 潮水 the")[:-1] == [2, 1, 1, 5]


@pytest.mark.parametrize(
    "options",
    [{}, {"legacy": True}, {"add_prefix_space": False}, {"add_eos_token": True}],
    ids=str,
)
def test_tokenizer_model_gives_the_ids_of_its_tokenizer_json(tmp_path, options):
    size = load_tokenizer(write_sentencepiece(tmp_path)).vocab_size
    added = [
        {"content": "<|end|>", "special": True, "rstrip": True, "normalized": False},
        {"content": "<l>", "special": False, "lstrip": True, "normalized": False},
        {"content": "<both>", "special": True, "lstrip": True, "rstrip": True, "normalized": False},
        {"content": "orl", "special": False, "single_word": True, "normalized": True},
        {"content": "x<l", "special": False, "normalized": True},
    ]
    options = options | {"added_tokens_decoder": dict(enumerate(added, size))}
    configure(tmp_path, tokenizer_class="LlamaTokenizer", add_bos_token=True, **options)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path / "json")
    load_tokenizer(tmp_path).save(tmp_path / "out")
    samples = texts(300, [*(token["content"] for token in added), "</s>", "x<l>", "\x1c"] * 2)
    for folder in (tmp_path, tmp_path / "json", tmp_path / "out"):
        ours = load_tokenizer(folder)
        for text in samples:
            assert ours.encode(text) == theirs.encode(text), text


@pytest.mark.parametrize(
    "options",
    [
        {"sp_model_kwargs": {"enable_sampling": True}},
        {"tokenizer_class": "T5Tokenizer"},
        {"special_tokens_pattern": "bos_eos"},
    ],
)
def test_an_unsupported_setting_is_named(tmp_path, options):
    with pytest.raises(CheckpointError, match=f"{next(iter(options))}.*save a tokenizer.json"):
        load_tokenizer(configure(write_sentencepiece(tmp_path), **options))


@pytest.mark.parametrize("value", [1, [1], [{}], {"0": {"content": None}}])
@pytest.mark.parametrize("key", ["added_tokens_decoder", "extra_special_tokens", "eos_token"])
def test_a_malformed_entry_is_named(tmp_path, key, value):
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json has a malformed"):
        load_tokenizer(configure(write_bert(tmp_path), **{key: value}))


def test_settings_that_stored_jobs_ignored_keep_their_fingerprint(tmp_path):
    from gpt3dist.checkpoint import open_checkpoint

    def fingerprint(**options):
        configure(write_sentencepiece(tmp_path), **options)
        tokenizer = load_tokenizer(tmp_path)
        return open_checkpoint(TINY, tokenizer=tokenizer).fingerprint(), tokenizer.encode(" a")

    before, ids = fingerprint()
    after, new_ids = fingerprint(tokenizer_class="LlamaTokenizer", add_eos_token=True)
    assert before == after and ids != new_ids
    assert fingerprint(add_bos_token=False)[0] != before


def with_splitter(folder, pattern):
    """GPT-2's vocabulary behind a pattern of its own, as in Qwen, Phi-4 and Mistral's Tekken."""
    description = json.loads((hub_folder(GPT2) / "tokenizer.json").read_text())
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    steps = [split | {"invert": False}, description["pre_tokenizer"] | {"use_regex": False}]
    description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


def test_a_prefix_space_is_not_put_before_every_piece(tmp_path):
    with_splitter(tmp_path, r"\p{N}")
    configure(tmp_path, tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    ours, text = load_tokenizer(tmp_path), "In 1234 it cost 5.60"
    assert ours.encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert ours.decode(ours.encode(text)) == f" {text}"


@pytest.mark.parametrize(
    ("model_type", "version", "fixed"),
    [("mistral", "4.50.0", True), ("mistral", "5.1.0", False), ("qwen2", "4.57.3", False)],
)
def test_fix_mistral_regex_acts_only_on_faulty_models(tmp_path, model_type, version, fixed):
    configure(with_splitter(tmp_path, r"\w+"), fix_mistral_regex=True)
    config = {"model_type": model_type, "transformers_version": version}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert len(load_tokenizer(tmp_path).encode("12")) == 1 + fixed  # the fix splits digits
