"""The `tokenizers` library, 0.x or 1.x, behind one interface. No other file calls it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tokenizers

from gpt3dist.text.description import Description, Json

VERSION = tokenizers.__version__
# In 1.x a Tokenizer is only a specification, and what it compiles to does the encoding.
_COMPILES = not VERSION.startswith("0.")
_TOKEN_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
# From here on 0.x's batch call is used, which wakes a thread pool but releases the GIL.
_LONG_TEXT = 4096


class Encoder:
    """With `split_special`, special tokens' names are encoded as plain text."""

    _source: Any  # their classes differ between the versions
    _encoder: Any

    def __init__(self, description: Description, *, split_special: bool = False) -> None:
        self._per_call = {"encode_special_tokens": split_special} if _COMPILES else {}
        with _reading(description):
            self._source = tokenizers.Tokenizer.from_str(description.text())
            self._encoder = self._source.compile() if _COMPILES else self._source
        if not _COMPILES:
            self._encoder.encode_special_tokens = split_special

    def add(self, tokens: list[Json]) -> None:
        """Entries of "added_tokens" without ids. One that is already there gets the new flags."""
        if tokens:
            self._source.add_tokens([tokenizers.AddedToken(**token) for token in tokens])
            self._encoder = self._source.compile() if _COMPILES else self._source

    def added_tokens(self) -> list[Json]:
        """The entries of "added_tokens", in id order."""
        encoder = self._encoder
        added = encoder.added_tokens if _COMPILES else encoder.get_added_tokens_decoder()
        return [
            {"id": index} | {name: getattr(added[index], name) for name in _TOKEN_FIELDS}
            for index in sorted(added)
        ]

    def vocabulary(self) -> dict[str, int]:
        """Without the added tokens."""
        return self._encoder.get_vocab(with_added_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._encoder.token_to_id(token)

    def encode(self, texts: list[str], add_special_tokens: bool = False) -> list[list[int]]:
        encoder = self._encoder
        options = self._per_call | {"add_special_tokens": add_special_tokens}
        try:
            if len(texts) == 1 and len(texts[0]) < _LONG_TEXT:
                return [encoder.encode(texts[0], **options).ids]
            batch = encoder.encode_batch if _COMPILES else encoder.encode_batch_fast
            return [encoding.ids for encoding in batch(texts, **options)]
        except Exception as error:
            if not _is_library_error(error):
                raise
            raise ValueError(f"The text holds a word outside the vocabulary ({error})") from error

    def decode(self, ids: list[int]) -> str:
        return self._encoder.decode(ids)


def _is_library_error(error: BaseException) -> bool:
    """How the library rejects its input. Any other error means that we called it wrongly."""
    return type(error) in (Exception, ValueError) or type(error).__name__ == "PanicException"


@contextlib.contextmanager
def _reading(description: Description) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # a Rust panic is not an Exception
        if not _is_library_error(error):
            raise
        if description.head.get("version") == "2.0" and not _COMPILES:
            raise NotImplementedError(
                f"tokenizers 1.x saved it in format 2.0, which tokenizers {VERSION} cannot read; "
                "pip install 'tokenizers>=1'"
            ) from error
        if _COMPILES and any(text in str(error) for text in ("not supported", "v1 cannot load")):
            raise NotImplementedError(f"{error}; pip install 'tokenizers<1'") from error
        raise ValueError(str(error)) from error
