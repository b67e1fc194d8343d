"""Tokenizers that run on the `tokenizers` library."""

import json
import logging
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models

from gpt3dist.errors import CheckpointError
from gpt3dist.text.settings import Settings, check_place
from gpt3dist.text.tokenizer import Tokenizer
from gpt3dist.text.vocabularies import from_byte_level

# Where the settings name no token for a role, the first of these that the vocabulary holds.
_USUAL = {
    "bos_token": ("<|begin_of_text|>", "<s>", "[CLS]", "<|endoftext|>"),
    "eos_token": ("<|end_of_text|>", "<|endoftext|>", "</s>", "[SEP]"),
}
_BYTE = re.compile("<0x([0-9A-F]{2})>")
# Han characters and full-width punctuation, which are written without spaces.
_UNSPACED = re.compile(
    "[\u3000-\u303f\u3400-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0002fa1f]"
)

# From here on the batch call is used, which wakes a thread pool but releases the GIL.
_LONG_TEXT = 4096


class FastTokenizer(Tokenizer):
    def __init__(self, backend: tokenizers.Tokenizer, settings: Settings) -> None:
        self._backend = backend
        backend.no_truncation()
        backend.no_padding()
        if isinstance(backend.model, models.BPE):
            backend.model.dropout = None
        if isinstance(backend.decoder, decoders.BPEDecoder | decoders.CTC):
            raise ValueError(f"its decoder, {type(backend.decoder).__name__}, is not supported")
        for role, usual in _USUAL.items():
            found = [token for token in usual if backend.token_to_id(token) is not None]
            settings.roles.setdefault(role, found[0] if found else None)
        self._add(settings)
        self._added = backend.get_added_tokens_decoder()
        self._vocabulary = backend.get_vocab(with_added_tokens=False)
        self.vocab_size = max([*self._vocabulary.values(), *self._added]) + 1
        self.drops_first_space = any(
            self._middle(token) == " a" and self._join([token]) == "a" for token in ("a", "▁a")
        )
        super().__init__(settings)

    def _add(self, settings: Settings) -> None:
        known = {t.content: t for t in self._backend.get_added_tokens_decoder().values()}
        changed = {}
        for token in settings.tokens():
            old = known.get(token.content)
            if old is None:
                matching = {"normalized": not token.special, **dict(token.matching)}
                new = AddedToken(token.content, special=token.special, **matching)
                known[token.content] = changed[token.content] = new
            elif token.special and not old.special:
                old.special = True
                changed[token.content] = old
        self._backend.add_tokens(list(changed.values()))
        for token in settings.added:
            check_place(token, self.token_id(token.content))

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def encode_continuations(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self._bare.encode_batch_fast(texts, add_special_tokens=False)]

    def _encode(self, text: str | list[str], special: bool) -> list[int]:
        try:
            words = isinstance(text, list)
            if len(text) < _LONG_TEXT:
                return self._backend.encode(text, None, words, add_special_tokens=special).ids
            return self._backend.encode_batch_fast([text], words, special)[0].ids
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"The text holds a word outside the vocabulary ({error})") from error

    @cached_property
    def _bare(self) -> tokenizers.Tokenizer:
        """A copy that puts no space in front, and reads special tokens' names as plain text."""

        def without_prefix(node: dict[str, Any]) -> dict[str, Any]:
            match node.get("type"):
                case "Prepend":
                    return {"type": "Sequence", "normalizers": []}
                case "Metaspace":
                    return node | {"prepend_scheme": "never"}
                case "ByteLevel":
                    return node | {"add_prefix_space": False}
            return node

        description = json.loads(self._backend.to_str(), object_hook=without_prefix)
        bare = tokenizers.Tokenizer.from_str(json.dumps(description | {"post_processor": None}))
        bare.encode_special_tokens = True
        return bare

    def _join(self, tokens: list[str]) -> str:
        decoder = self._backend.decoder
        return decoder.decode(tokens) if decoder else " ".join(tokens)

    def _middle(self, token: str) -> str:
        """What the decoder makes of a token that follows another."""
        return self._join(["a", token])[1:]

    def _pieces(self) -> list[bytes]:
        pieces = [b""] * self.vocab_size
        byte_level = self._middle("Ġ") == " "
        for token, index in self._vocabulary.items():
            pieces[index] = from_byte_level(token) if byte_level else self._spelled(token)
        for index, added in self._added.items():
            if added.special:
                pieces[index] = b""
            elif added.content not in self._vocabulary:
                text = added.content
                pieces[index] = text.encode() if byte_level else self._spelled(text)
        return pieces

    def _spelled(self, token: str) -> bytes:
        text = self._middle(token)
        if (byte := _BYTE.fullmatch(token)) and token not in text:
            return bytes.fromhex(byte[1])
        if _UNSPACED.match(token):
            text = text.removeprefix(" ")
        return text.encode()

    def added_texts(self) -> Iterable[str]:
        return (token.content for token in self._added.values())

    def _save(self, folder: Path) -> dict[str, Any]:
        (folder / "tokenizer.json").write_text(self._backend.to_str(), encoding="utf-8")
        # The generic class takes tokenizer.json as it stands; a model's own class rebuilds it.
        return {"tokenizer_class": "PreTrainedTokenizerFast"}


class JiebaTokenizer(FastTokenizer):
    """ModelScope's Chinese BPE: jieba finds the words, and merges stay inside each."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: Settings) -> None:
        try:
            import jieba
        except ImportError as error:
            raise CheckpointError(
                "This tokenizer splits words with jieba: pip install 'gpt3dist[jieba]'"
            ) from error
        jieba.setLogLevel(logging.WARNING)
        self._jieba = jieba.Tokenizer()
        # Built here: jieba's own start-up unmarshals a cache from the shared temporary folder.
        self._jieba.FREQ, self._jieba.total = self._jieba.gen_pfdict(self._jieba.get_dict_file())
        self._jieba.initialized = True
        super().__init__(backend, settings)

    def encode_continuations(self, texts: list[str]) -> list[list[int]]:
        words = [self._jieba.lcut(text) for text in texts]
        encoded = self._bare.encode_batch(words, is_pretokenized=True, add_special_tokens=False)
        return [one.ids for one in encoded]

    def _encode(self, text: str | list[str], special: bool) -> list[int]:
        return super()._encode(self._jieba.lcut(text), special)

    def _save(self, folder: Path) -> dict[str, Any]:
        return super()._save(folder) | {"word_segmenter": "jieba"}
