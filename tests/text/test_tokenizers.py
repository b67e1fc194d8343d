import base64
import json
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tiktoken
import tokenizers
from conftest import GPT2, SMOLLM
from text.samples import hub_folder, sentencepiece_model, texts, write_bert, write_sentencepiece
from transformers import AutoTokenizer, BertTokenizer, PreTrainedTokenizerFast

from gpt3dist.errors import CheckpointError
from gpt3dist.text import byte_tokenizer, has_tokenizer, load_tokenizer
from gpt3dist.text.vocabularies import from_byte_level

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<s>", "</s>"]


def configure(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def copy(name, folder, *files):
    for file in files:
        shutil.copy(hub_folder(name) / file, folder)
    return folder


def assert_same(ours, theirs, samples):
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_token_id, theirs.eos_token_id)
    assert ours.vocab_size == len(theirs)
    for text in samples:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.encode(text, special=False) == theirs.encode(text, add_special_tokens=False)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), text


def assert_saves(ours, folder, samples):
    ours.save(folder)
    assert_same(ours, AutoTokenizer.from_pretrained(folder), samples)
    again = load_tokenizer(folder)
    assert (again.pieces, again.bos_id, again.eos_id) == (ours.pieces, ours.bos_id, ours.eos_id)
    assert list(map(again.encode, samples)) == list(map(ours.encode, samples))


def test_published_tokenizers_match_transformers(real_model, tmp_path):
    ours = load_tokenizer(hub_folder(real_model))
    # AutoTokenizer 5 drops SmolLM2's digit splitting; this class takes the file as it stands.
    auto = AutoTokenizer if real_model == GPT2 else PreTrainedTokenizerFast
    theirs = auto.from_pretrained(hub_folder(real_model))
    assert_same(ours, theirs, ["", *texts(200, SPECIAL)])
    singles = theirs.batch_decode([[n] for n in range(len(theirs))], skip_special_tokens=True)
    assert [piece.decode(errors="replace") for piece in ours.pieces] == singles
    assert ours.piece(ours.eos_id) == ours.piece(ours.vocab_size) == ours.piece(-1) == b""
    assert_saves(ours, tmp_path, texts(20, SPECIAL))


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "GPT2Tokenizer"},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "add_bos_token": True},
        {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None, "pad_token": "[PAD]"},
    ],
)
def test_vocabulary_and_merges_match_transformers(tmp_path, settings):
    configure(copy(GPT2, tmp_path, "vocab.json", "merges.txt"), **settings)
    samples = texts(100, [*SPECIAL, "[PAD]"])
    assert_same(load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path), samples)


def test_megatron_file_names_with_byte_order_mark_and_crlf(tmp_path):
    for name in ("vocab.json", "merges.txt"):
        data = (hub_folder(GPT2) / name).read_bytes().replace(b"\n", b"\r\n")
        (tmp_path / f"gpt2-{name}").write_bytes(b"\xef\xbb\xbf" + data)
    text = "".join(texts(30, SPECIAL))
    expected = load_tokenizer(hub_folder(GPT2)).encode(text)
    assert has_tokenizer(tmp_path)
    assert load_tokenizer(tmp_path, "GPT2BPETokenizer").encode(text) == expected
    merges = (tmp_path / "gpt2-merges.txt").rename(tmp_path / "vocab.bpe")
    with pytest.raises(CheckpointError, match=r"gpt2-merges\.txt"):
        load_tokenizer(tmp_path)
    assert load_tokenizer(tmp_path / "gpt2-vocab.json", merges=merges).encode(text) == expected


def test_stored_truncation_and_padding_are_ignored(tmp_path):
    byte_tokenizer().save(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=4)
    backend.save(str(tmp_path / "tokenizer.json"))
    ours = load_tokenizer(tmp_path)
    assert [ours.encode(text) for text in ("a", "abcdefg")] == [[97], list(b"abcdefg")]


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_sentencepiece_matches_the_library(tmp_path, model_type):
    ours = load_tokenizer(write_sentencepiece(tmp_path, model_type))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(model_type))
    for text in ["", *texts(200)]:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize("kind", [None, "GPTSentencePieceTokenizer", "SentencePieceTokenizer"])
def test_sentencepiece_exports_load_in_transformers(tmp_path, kind, model_type):
    ours = load_tokenizer(write_sentencepiece(tmp_path, model_type), kind)
    samples = [text.lstrip(" ") for text in texts(100, [*SPECIAL, "<EOD>"])]
    assert_saves(ours, tmp_path / "out", samples)


def test_megatron_sentencepiece_variants(tmp_path):
    llama, gpt, full = (
        load_tokenizer(write_sentencepiece(tmp_path), kind)
        for kind in ("Llama2Tokenizer", "GPTSentencePieceTokenizer", "SentencePieceTokenizer")
    )
    assert llama.encode("the tide") == [1, *gpt.encode("the tide")]
    assert gpt.encode("the tide") == full.encode("the tide")
    added = [full.token_id(token) for token in ("<CLS>", "<SEP>", "<EOD>", "<MASK>", "<PAD>")]
    assert added == list(range(gpt.vocab_size, full.vocab_size))
    assert (gpt.eos_id, full.eos_id) == (2, added[2])


@pytest.mark.parametrize("legacy", [False, True])
def test_llama_tokenizer_json_of_the_older_kind(tmp_path, legacy):
    configure(write_sentencepiece(tmp_path), tokenizer_class="LlamaTokenizer", add_bos_token=True)
    backend = AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    backend.normalizer, backend.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    backend.save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path, tokenizer_class="LlamaTokenizer", legacy=legacy)
    ours = load_tokenizer(tmp_path)
    assert_same(ours, AutoTokenizer.from_pretrained(tmp_path), texts(200, SPECIAL))
    assert ours.pieces == load_tokenizer(tmp_path / "tokenizer.model").pieces
    for text, ids in zip(texts(50), ours.encode_continuations(texts(50)), strict=True):
        assert b"".join(map(ours.piece, ids)) == text.encode()


def test_rank_file_matches_tiktoken(tmp_path):
    vocabulary = json.loads((hub_folder(GPT2) / "vocab.json").read_bytes())
    ranks = {from_byte_level(token): rank for token, rank in vocabulary.items() if rank < 12000}
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (tmp_path / "tokenizer.model").write_bytes(b"".join(lines))
    special = {"<|begin_of_text|>": 12000, "<|end_of_text|>": 12001, "<|eot_id|>": 12009}
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
        r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    theirs = tiktoken.Encoding("x", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    ours = load_tokenizer(tmp_path)
    assert (ours.bos_id, ours.eos_id, ours.vocab_size) == (12000, 12001, 12256)
    for text in texts(300, special):
        assert ours.encode(text) == [12000, *theirs.encode(text, allowed_special="all")]
    assert_saves(ours, tmp_path / "out", texts(20, special))


@pytest.mark.parametrize("lower", [True, False])
def test_bert_matches_transformers_without_the_last_sep(tmp_path, lower):
    kind = "BertWordPieceLowerCase" if lower else "BertWordPieceCase"
    ours = load_tokenizer(write_bert(tmp_path), kind)
    theirs = BertTokenizer.from_pretrained(tmp_path, do_lower_case=lower)
    for text in texts(100):
        assert [*ours.encode(text), ours.eos_id] == theirs.encode(text)
    assert ours.decode(ours.encode("the tides, out.潮水了。")) == "the tides, out.潮水了。"
    assert_saves(ours, tmp_path / "out", ["the tides, out."])


def test_jieba_splits_words_before_merging(tmp_path, monkeypatch):
    import jieba

    sample = "今天天气真好，我们去海边看潮水。"  # noqa: RUF001
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([sample] * 2, special_tokens=["<|endoftext|>", "<sep>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    load_tokenizer(tmp_path, "jieba").save(tmp_path / "out")
    ours = load_tokenizer(tmp_path / "out")
    monkeypatch.setattr(jieba.dt, "tmp_dir", str(tmp_path))
    for text in [sample, *texts(30)]:
        assert ours.encode(text) == backend.encode(jieba.lcut(text), is_pretokenized=True).ids
        assert ours.encode_continuations([text]) == [ours.encode(text)]
        assert ours.decode(ours.encode(text)) == text
    assert ours.encode(sample) != backend.encode(sample).ids
    assert (ours.eos_id, ours.token_id("<sep>")) == (0, 1)
    monkeypatch.setitem(sys.modules, "jieba", None)
    with pytest.raises(CheckpointError, match=r"gpt3dist\[jieba\]"):
        load_tokenizer(tmp_path, "jieba")


def test_null_tokenizer(tmp_path):
    ours = load_tokenizer(None, "NullTokenizer", vocab_size=12)
    assert (ours.vocab_size, ours.eos_id, ours.encode("3 12 11")) == (13, 12, [3, 12, 11])
    assert ours.decode([3, 11, 12]) == "3 11"
    with pytest.raises(ValueError, match="outside the vocabulary"):
        ours.encode("3 112")
    assert_saves(ours, tmp_path, ["3 11 0"])


def test_byte_tokenizer(tmp_path):
    ours = byte_tokenizer(1000)
    assert (ours.vocab_size, ours.eos_id) == (1000, 256)
    assert ours.pieces[:257] == [*(bytes([n]) for n in range(256)), b""]
    assert len({piece for piece in ours.pieces[257:] if piece.decode().isprintable()}) == 743
    assert all(ours.encode(text) == list(text.encode()) for text in texts(50))
    assert ours.max_piece_bytes == len("<|endoftext|>")
    assert_saves(ours, tmp_path, texts(20))


def test_added_tokens_take_the_next_ids(tmp_path):
    byte_tokenizer().save(tmp_path)
    ours = load_tokenizer(tmp_path, add_tokens=["<|endoftext|>", "[PAD]"])
    assert (ours.vocab_size, ours.encode("a[PAD]"), ours.piece(257)) == (258, [97, 257], b"")
    configure(tmp_path, added_tokens_decoder={"257": {"content": "é é"}})
    assert load_tokenizer(tmp_path).piece(257) == "é é".encode()
    configure(tmp_path, added_tokens_decoder={"300": {"content": "<x>"}})
    with pytest.raises(CheckpointError, match="'<x>' id 300"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "vocab.json", "tokenizer.model", "vocab.txt", "tokenizer_config.json"],
)
@pytest.mark.parametrize("content", [b"", b'{"version": "1.0", "mod', b"\xff\x00\x01"])
def test_a_damaged_file_is_named(tmp_path, name, content):
    if name == "tokenizer_config.json":
        write_bert(tmp_path)
    (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=name):
        load_tokenizer(tmp_path)


def test_missing_and_unknown_tokenizers(tmp_path):
    assert not has_tokenizer(tmp_path)
    with pytest.raises(CheckpointError, match="--tokenizer"):
        load_tokenizer(tmp_path)
    with pytest.raises(CheckpointError, match="'MultimodalTokenizer'"):
        load_tokenizer(write_bert(tmp_path), "MultimodalTokenizer")
    with pytest.raises(ValueError, match=r"lone surrogate, U\+D83D, at character 2"):
        byte_tokenizer().encode("ab\ud83d")


def test_loading_imports_nothing_heavy():
    code = (
        "import sys, gpt3dist.text as text; text.load_tokenizer(sys.argv[1]).encode('a');"
        "print(*{'torch', 'transformers', 'jinja2', 'sentencepiece'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", code, hub_folder(SMOLLM)]
    assert subprocess.check_output(command, text=True).split() == []
