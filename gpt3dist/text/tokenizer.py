"""What every tokenizer does. Decoding is one rule for all: join the tokens' bytes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from gpt3dist.arguments import StrPath
from gpt3dist.text.settings import Settings, write_settings


def utf8(text: str, name: str) -> bytes:
    """`text` as bytes; `name` says what it is if it cannot be encoded."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} holds a lone surrogate, U+{ord(text[error.start]):04X}, at character "
            f"{error.start}; it is not valid Unicode"
        ) from None


class Tokenizer(ABC):
    """Text to ids and back. It may be used from several threads at once."""

    vocab_size: int  # one more than the highest id
    drops_first_space: bool  # a text's leading space is an artefact, as in SentencePiece

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.bos_id, self.eos_id = (
            self.token_id(token) if (token := settings.roles.get(role)) else None
            for role in ("bos_token", "eos_token")
        )

    def encode(self, text: str, special: bool = True) -> list[int]:
        """The ids of `text`, with the tokens that the model expects around it if `special`."""
        utf8(text, "The text")
        return self._encode(text, special)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of a conversation, ending where the assistant's reply begins."""
        from gpt3dist.text.chat import render_chat  # jinja2 takes 40 ms to import

        return self.encode(render_chat(self._settings, messages), special=False)

    def piece(self, token: int) -> bytes:
        """The bytes a token adds in the middle of a text; none if it is special or unknown."""
        return self.pieces[token] if 0 <= token < self.vocab_size else b""

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, without special tokens."""
        data = b"".join(map(self.piece, ids))
        return (data.removeprefix(b" ") if self.drops_first_space else data).decode(
            errors="replace"
        )

    @cached_property
    def pieces(self) -> list[bytes]:
        """`piece` for every id."""
        return self._pieces()

    @cached_property
    def max_piece_bytes(self) -> int:
        """The longest token, special ones included: n tokens spell at most n times this."""
        return max(*map(len, self.pieces), *(len(text.encode()) for text in self.added_texts()))

    def save(self, folder: StrPath) -> None:
        """Write files that `load_tokenizer` and transformers' AutoTokenizer read."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        write_settings(folder, self._settings, self._save(folder))

    @abstractmethod
    def token_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, such as "<sep>"."""

    @abstractmethod
    def encode_continuations(self, texts: list[str]) -> list[list[int]]:
        """Ids for texts that continue another: no space in front, and no special tokens."""

    @abstractmethod
    def _encode(self, text: str, special: bool) -> list[int]: ...

    @abstractmethod
    def _pieces(self) -> list[bytes]: ...

    @abstractmethod
    def added_texts(self) -> Iterable[str]: ...

    @abstractmethod
    def _save(self, folder: Path) -> dict[str, Any]:
        """Write the vocabulary and return its entries for tokenizer_config.json."""
