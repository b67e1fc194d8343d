"""Finding a tokenizer's files and choosing their reader."""

import re
from collections.abc import Iterable
from pathlib import Path

from gpt3dist.arguments import StrPath
from gpt3dist.errors import CheckpointError
from gpt3dist.text import vocabularies
from gpt3dist.text.fast import FastTokenizer, JiebaTokenizer
from gpt3dist.text.settings import Added, Settings, read_settings
from gpt3dist.text.tokenizer import Tokenizer

_JSON, _BPE, _MODEL, _BERT = "tokenizer.json", "*vocab.json", "*.model", "*vocab.txt"
_FILES = (_JSON, _BPE, "tokenizer.model", _MODEL, _BERT)
# The file that each kind reads, where a folder holds several.
_KINDS = {
    "GPT2BPETokenizer": _BPE,
    "HuggingFaceTokenizer": _JSON,
    "SentencePieceTokenizer": _MODEL,
    "GPTSentencePieceTokenizer": _MODEL,
    "Llama2Tokenizer": _MODEL,
    "Llama3Tokenizer": _MODEL,
    "BertWordPieceLowerCase": _BERT,
    "BertWordPieceCase": _BERT,
    "jieba": _JSON,
}
_RANK_LINE = re.compile(rb"(\xef\xbb\xbf)?[A-Za-z0-9+/]+=* \d+\r?\n")


def has_tokenizer(folder: StrPath) -> bool:
    """Whether `folder` holds a vocabulary in a form that `load_tokenizer` knows."""
    return any(any(Path(folder).glob(pattern)) for pattern in _FILES)


def byte_tokenizer(vocab_size: int = 257) -> Tokenizer:
    """Ids 0 to 255 are bytes, 256 ends a document, and higher ids decode to made-up words."""
    if vocab_size < 257:
        raise ValueError(f"vocab_size must be at least 257 for a byte tokenizer, not {vocab_size}")
    return FastTokenizer(vocabularies.plain_bytes(vocab_size), Settings())


def load_tokenizer(
    path: StrPath | None,
    kind: str | None = None,
    *,
    merges: StrPath | None = None,
    vocab_size: int | None = None,
    add_tokens: Iterable[str] = (),
) -> Tokenizer:
    """Open the tokenizer in a folder, or the one whose vocabulary is the file `path`.

    `kind` is a Megatron `tokenizer_type` or "jieba". `merges` is for a merges file that is not
    beside its vocabulary. NullTokenizer needs no path but a `vocab_size`, which is also its end
    id. `add_tokens` are special tokens, such as padding, to append if they are missing.
    """
    if kind == "NullTokenizer":
        if vocab_size is None or vocab_size < 1:
            raise CheckpointError("NullTokenizer needs the vocab_size that training was given")
        return FastTokenizer(
            vocabularies.numbers(vocab_size), Settings({"eos_token": str(vocab_size)})
        )
    if kind is not None and kind not in _KINDS:
        raise CheckpointError(
            f"Tokenizer type {kind!r} is not supported; pass --tokenizer with a tokenizer.json. "
            f"The known types are NullTokenizer, {', '.join(_KINDS)}"
        )
    file = _find(path, kind)
    try:
        settings = read_settings(file.parent)
        settings.added += map(Added, add_tokens)
        return _read(file, kind, settings, merges)
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise CheckpointError(
            f"Cannot read the tokenizer {file}: {error}. Restore its files, or pass --tokenizer"
        ) from error


def _find(path: StrPath | None, kind: str | None) -> Path:
    if path is not None:
        if Path(path).is_file():
            return Path(path)
        for pattern in (_KINDS[kind], *_FILES) if kind else _FILES:
            found = sorted(Path(path).glob(pattern))
            if len(found) > 1:
                names = ", ".join(file.name for file in found)
                raise CheckpointError(f"{path} holds {names}; name one of them with --tokenizer")
            if found:
                return found[0]
    raise CheckpointError(
        f"No tokenizer at {path}; pass --tokenizer with a folder that holds tokenizer.json, "
        "vocab.json with merges.txt, tokenizer.model or vocab.txt"
    )


def _read(file: Path, kind: str | None, settings: Settings, merges: StrPath | None) -> Tokenizer:
    options = settings.options
    if file.suffix == ".txt":
        lowercase = kind != "BertWordPieceCase" and options.get("do_lower_case", True)
        backend = vocabularies.bert_wordpiece(file, lowercase)
    elif file.suffix != ".json":
        with file.open("rb") as stream:
            ranked = _RANK_LINE.match(stream.read(256))  # LLaMA 2 and 3 use the same file name
        if not ranked:
            from gpt3dist.text.spm import SentencePieceTokenizer

            return SentencePieceTokenizer(file, settings, kind)
        backend = vocabularies.llama3_bpe(file)
    elif merges or file.match(_BPE):
        beside = file.with_name(file.name.removesuffix("vocab.json") + "merges.txt")
        backend = vocabularies.gpt2_bpe(file, Path(merges or beside), settings)
    else:
        backend = vocabularies.described(file, settings)
        if kind in ("SentencePieceTokenizer", "GPTSentencePieceTokenizer"):
            backend.post_processor = None  # these were trained without BOS
    if "jieba" in (kind, options.get("word_segmenter")):
        return JiebaTokenizer(backend, settings)
    return FastTokenizer(backend, settings)
