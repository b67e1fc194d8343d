"""Decoding one token at a time."""

import codecs
from collections.abc import Container, Sequence

from gpt3dist.text.tokenizer import Tokenizer

_Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """The text that each token adds to a prompt: decode(prompt) + pushes + flush is the whole.

    If the prompt's ids end inside a character, that character comes with the continuation.
    `keep_space` keeps a first space even after an empty prompt, as constrained text needs.
    The special tokens in `shown` are never skipped.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        keep_space: bool = False,
        skip_special_tokens: bool = True,
        shown: Container[int] = (),
    ) -> None:
        self._piece = tokenizer.piece if skip_special_tokens else tokenizer.spelling
        self._shown, self._spelling = shown, tokenizer.spelling
        self._decoder = _Decoder("replace")
        tail = b""  # an unfinished character has at most three bytes
        for token in reversed(prompt_ids):
            tail = self._piece(token) + tail
            if len(tail) >= 3:
                break
        self._decoder.decode(tail)
        self._drop_space = tokenizer.drops_first_space and not tail and not keep_space

    def push(self, token: int) -> str:
        """The characters that `token` completes."""
        piece = self._spelling(token) if token in self._shown else self._piece(token)
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def flush(self) -> str:
        """U+FFFD if the text ended inside a character, else nothing."""
        return self._decoder.decode(b"", final=True)
