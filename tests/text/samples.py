"""Awkward texts and small tokenizers of each kind, for the text and constraint tests."""

import io
import random
from functools import cache
from pathlib import Path

import sentencepiece
from huggingface_hub import hf_hub_download

WORDS = [
    *["the", "tide", "went", "out", "and", "came", "in", "again", "Hello", "world", "don't"],
    *["1234567", "3.14", ",", ".", "!", "\n", "\n\n", "\t", " ", "  ", "café", "e\u0301"],
    *["潮水", "退去", "了", "。", "😀", "👩‍👩‍👧", "Ωμέγα", "\r\n"],
]


def texts(count, extra=(), seed=0):
    rng = random.Random(seed)
    words = [*WORDS, *extra]
    return [
        "".join(rng.choice(words) + rng.choice(["", " "]) for _ in range(rng.randint(1, 12)))
        for _ in range(count)
    ]


@cache
def hub_folder(name):
    for file in ("vocab.json", "merges.txt", "tokenizer_config.json", "tokenizer.json"):
        path = hf_hub_download(name, file)
    return Path(path).parent


@cache
def sentencepiece_model(model_type="bpe"):
    """Trained with LLaMA's settings. Emoji are left to the byte fallback."""
    corpus = [line for text in texts(300, seed=1) for line in text.splitlines()]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for line in corpus if max(line, default="") < "\U00010000"),
        model_writer=model,
        model_type=model_type,
        vocab_size=360,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def write_sentencepiece(folder, model_type="bpe"):
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(model_type))
    return folder


def write_bert(folder):
    tokens = "[PAD] [UNK] [CLS] [SEP] [MASK] the tide went out hello world cafe ##s , . 潮 水 了 。"
    (folder / "vocab.txt").write_text("\n".join(tokens.split()) + "\n", encoding="utf-8")
    return folder
