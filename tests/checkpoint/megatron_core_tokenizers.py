"""A checkpoint's tokenizer gives the ids of megatron-core's own, built from the same `args`."""

import argparse
import base64
import json
import shutil

import pytest
import tokenizers
import torch
from checkpoint.samples import DATA
from megatron.core.tokenizers.text.utils.build_tokenizer import build_tokenizer
from text.samples import hub_folder, texts, write_sentencepiece

from gpt3dist.checkpoint import open_checkpoint
from gpt3dist.errors import CheckpointError
from gpt3dist.text.vocabularies import from_byte_level

# The defaults of Megatron-LM 0.16.
FLAGS = {
    **dict.fromkeys(("tokenizer_model", "tokenizer_metadata", "tokenizer_special_tokens")),
    **dict.fromkeys(("vocab_size", "vocab_file", "merge_file", "tiktoken_pattern")),
    **dict.fromkeys(("legacy_tokenizer", "tokenizer_sentencepiece_legacy"), False),
    **dict.fromkeys(("tokenizer_hf_include_special_tokens", "trust_remote_code"), False),
    "tokenizer_hf_use_fast": True,
    "tiktoken_num_special_tokens": 1000,
}


@pytest.fixture
def files(tmp_path):
    """The folder in which Megatron saves its tokenizer."""
    shutil.copytree(DATA / "llama_torch_dist" / "iter_0000010", tmp_path / "iter_0000010")
    (folder := tmp_path / "iter_0000010" / "tokenizer").mkdir()
    return folder


def opened(files, **flags):
    path = files.parent / "common.pt"
    saved = torch.load(DATA / "llama_torch_dist/iter_0000010/common.pt", weights_only=False)
    vars(saved["args"]).update(flags)
    torch.save(saved, path)
    return open_checkpoint(files.parent.parent)


def assert_same_ids(files, source, samples=None, **flags):
    flags = FLAGS | flags
    theirs = build_tokenizer(argparse.Namespace(**flags | {"tokenizer_model": str(source)}))
    checkpoint = opened(files, **flags)
    ours = checkpoint.load_tokenizer()
    assert (ours.vocab_size, checkpoint.eos_ids) == (theirs.vocab_size, (theirs.eod,))
    for text in samples or texts(40):
        assert ours.encode(text) == theirs.tokenize(text)


@pytest.mark.parametrize("kind", ["SentencePiece", "GPTSentencePiece", "Llama2"])
def test_sentencepiece(files, kind):
    source = write_sentencepiece(files) / "tokenizer.model"
    assert_same_ids(files, source, tokenizer_type=f"{kind}Tokenizer")


@pytest.mark.parametrize("flags", [{}, FLAGS | {"legacy_tokenizer": True}])
def test_sentencepiece_before_megatron_core_had_its_own(files, flags):
    write_sentencepiece(files)
    llama = opened(files, **flags, tokenizer_type="Llama2Tokenizer").load_tokenizer()
    assert llama.encode("the")[0] == llama.bos_id == 1
    appended = opened(files, **flags, tokenizer_type="SentencePieceTokenizer", vocab_extra_ids=3)
    assert appended.eos_ids == (llama.vocab_size + 2,)  # after <CLS> and <SEP>
    assert appended.load_tokenizer().token_id("<extra_id_0>") == llama.vocab_size + 5


def test_sentencepiece_with_special_tokens(files):
    source = write_sentencepiece(files) / "tokenizer.model"
    special = {"pad_token": "<PAD>", "eos_token": "<END>"}
    flags = {"tokenizer_sentencepiece_legacy": True, "tokenizer_special_tokens": special}
    assert_same_ids(files, source, tokenizer_type="SentencePieceTokenizer", **flags)


@pytest.mark.parametrize("pattern", ["v1", "v2"])
def test_tiktoken_rank_list(files, pattern):
    gpt2 = json.loads((hub_folder("openai-community/gpt2") / "vocab.json").read_bytes())
    tokens = [bytes([n]) for n in range(256)] + [*map(from_byte_level, list(gpt2)[256:3000])]
    ranks = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    (files / "tokenizer.json").write_text(json.dumps(ranks))
    samples = texts(80, extra=["camelCase", "a/b", "</s>", "<SPECIAL_9>"])
    flags = {"vocab_size": 2500, "tiktoken_num_special_tokens": 20, "tiktoken_pattern": pattern}
    assert_same_ids(
        files, files / "tokenizer.json", samples, tokenizer_type="TikTokenizer", **flags
    )


@pytest.fixture
def with_bos(files):
    words = {"<unk>": 0, "<s>": 1, "</s>": 2, "the": 3, "tide": 4}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    begin = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.post_processor = begin
    tokenizer.save(str(files / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    settings["chat_template"] = "tide {{ messages[0].content }}"
    (files / "tokenizer_config.json").write_text(json.dumps(settings))
    return files


@pytest.mark.parametrize("bos", [False, True])
def test_hugging_face(with_bos, bos):
    flags = {"tokenizer_hf_include_special_tokens": bos, "tokenizer_special_tokens": ["<tool>"]}
    samples = ["the tide <tool>"]
    assert_same_ids(with_bos, with_bos, samples, tokenizer_type="HuggingFaceTokenizer", **flags)


@pytest.mark.parametrize("kind", ["HFTokenizer", "SFTTokenizer"])
def test_other_names_for_hugging_face_at_the_path_of_training(with_bos, kind, tmp_path):
    source = with_bos.rename(tmp_path / "elsewhere")
    checkpoint = opened(with_bos, tokenizer_type=kind, tokenizer_model=str(source))
    assert (checkpoint.load_tokenizer().encode("tide"), checkpoint.eos_ids) == ([1, 4], (2,))


def test_the_chat_template_is_that_of_training(with_bos):
    def chat(**flags):
        tokenizer = opened(with_bos, **FLAGS, **flags).load_tokenizer()
        return tokenizer.encode_chat([{"role": "user", "content": "the"}])

    assert chat(tokenizer_type="HuggingFaceTokenizer", chat_template="tide tide") == [4, 4]
    assert chat(tokenizer_type="SFTTokenizer", sft_tokenizer_prompt_format="default") == [4, 3]
    assert chat(tokenizer_type="SFTTokenizer", sft_tokenizer_prompt_format="identity") == [3]
    with pytest.raises(ValueError, match="sft_tokenizer_prompt_format"):
        chat(tokenizer_type="SFTTokenizer", sft_tokenizer_prompt_format="nemotron-h-aligned")


@pytest.mark.parametrize(
    ("flags", "size", "end"),
    [
        ({}, 101, 100),
        ({"null_tokenizer_eod_id": None}, 100, 99),
        ({"null_tokenizer_eod_id": 0}, 100, 0),
    ],
)
def test_null_tokenizer_by_release(files, flags, size, end):
    checkpoint = opened(files, tokenizer_type="NullTokenizer", vocab_size=100, **flags)
    assert (checkpoint.config.vocab_size, checkpoint.eos_ids) == (size, (end,))
    assert checkpoint.load_tokenizer().encode("0 10 99") == [0, 10, 99]


def test_tokenizer_metadata_is_refused(with_bos):
    with pytest.raises(CheckpointError, match=r"tokenizer_metadata=.*--tokenizer"):
        opened(with_bos, tokenizer_type="HuggingFaceTokenizer", tokenizer_metadata="custom.json")
