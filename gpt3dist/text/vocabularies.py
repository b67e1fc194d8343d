"""Vocabularies that come without a tokenizer.json, built for the `tokenizers` library."""

import base64
import json
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from gpt3dist.text.settings import Settings, read_text

# Byte-level BPE writes a visible Latin-1 byte as itself, and the others from U+0100 upwards.
_HIDDEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_SHOW = {byte: 0x100 + place for place, byte in enumerate(_HIDDEN)}
_HIDE = dict.fromkeys(_HIDDEN, 0xFFFD) | {shown: byte for byte, shown in _SHOW.items()}

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPECIAL = [
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
    *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id"),
    *("python_tag", "image", *(f"reserved_special_token_{n}" for n in range(2, 246))),
]


def to_byte_level(data: bytes) -> str:
    return data.decode("latin-1").translate(_SHOW)


def from_byte_level(token: str) -> bytes:
    try:
        return token.translate(_HIDE).encode("latin-1")
    except UnicodeEncodeError:  # outside the alphabet, a token stands for its own text
        return token.encode()


def _byte_level(model: models.BPE, prefix_space: bool = False) -> Tokenizer:
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _begin_with(tokenizer: Tokenizer, token: str) -> None:
    """Make `token` the first of every text."""
    tokenizer.post_processor = processors.TemplateProcessing(
        single=["begin", "$A"],
        special_tokens=[{"id": "begin", "ids": [tokenizer.token_to_id(token)], "tokens": [token]}],
    )


def _split_words(tokenizer: Tokenizer, pattern: str) -> None:
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )


def described(path: Path, settings: Settings) -> Tokenizer:
    """From a tokenizer.json."""
    tokenizer = Tokenizer.from_str(read_text(path))
    if settings.family("Llama") and "Prepend" in repr(tokenizer.normalizer):
        # Older files put a space after every special token; transformers does only if `legacy`.
        scheme = "always" if settings.options.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return tokenizer


def gpt2_bpe(vocabulary: Path, merges: Path, settings: Settings) -> Tokenizer:
    lines = read_text(merges).split("\n")
    rows = (line.split() for line in lines[lines[0].startswith("#version") :] if line)
    pairs = [(left, right) for left, right in rows]
    model = models.BPE(json.loads(read_text(vocabulary)), pairs)
    tokenizer = _byte_level(model, bool(settings.options.get("add_prefix_space")))
    if settings.family("Qwen2"):
        tokenizer.normalizer = normalizers.NFC()
        _split_words(tokenizer, _LLAMA3_WORDS.replace("{1,3}", ""))  # digits one by one
    if settings.options.get("add_bos_token"):
        _begin_with(tokenizer, settings.roles.get("bos_token") or "<|endoftext|>")
    return tokenizer


def llama3_bpe(path: Path) -> Tokenizer:
    """From a tiktoken rank file. Any two tokens that join to a third merge, lowest rank first."""
    rows = (line.split() for line in read_text(path).split("\n") if line)
    ranks = {to_byte_level(base64.b64decode(text, validate=True)): int(n) for text, n in rows}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = _byte_level(models.BPE(ranks, merges, ignore_merges=True))
    _split_words(tokenizer, _LLAMA3_WORDS)
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _LLAMA3_SPECIAL])
    _begin_with(tokenizer, "<|begin_of_text|>")
    return tokenizer


def bert_wordpiece(path: Path, lowercase: bool) -> Tokenizer:
    """A prompt opens with [CLS] but gets no [SEP], which would end the document."""
    lines = read_text(path).removesuffix("\n").split("\n")
    vocabulary = {token: index for index, token in enumerate(lines)}
    if missing := {"[UNK]", "[CLS]", "[SEP]"} - vocabulary.keys():
        raise ValueError(f"a BERT vocabulary must hold {', '.join(sorted(missing))}")
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    special = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    tokenizer.add_special_tokens([token for token in special if token in vocabulary])
    _begin_with(tokenizer, "[CLS]")
    return tokenizer


def numbers(end: int) -> Tokenizer:
    """Megatron's NullTokenizer: a text is its ids, written out with spaces between."""
    tokenizer = Tokenizer(models.WordLevel({str(index): index for index in range(end + 1)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([AddedToken(str(end), single_word=True, special=True)])
    return tokenizer


def plain_bytes(size: int) -> Tokenizer:
    """256 bytes, the end of a document, then made-up words that encoding never produces."""
    words = ("Ġ" + "".join(word) for n in count(1) for word in product(ascii_lowercase, repeat=n))
    tokens = [*to_byte_level(bytes(range(256))), "<|endoftext|>", *islice(words, size - 257)]
    return _byte_level(models.BPE({token: index for index, token in enumerate(tokens)}, []))
