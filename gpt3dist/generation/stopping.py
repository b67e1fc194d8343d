"""Stop strings, and text that is released only once no stop string can claim it."""

from collections.abc import Iterable, Sequence

from gpt3dist.text import Detokenizer, Tokenizer
from gpt3dist.text.tokenizer import start_of_part


class StopStrings:
    """Finds the token that completes a stop string. Its state is a few bytes, so beams fork it."""

    def __init__(
        self, texts: Sequence[str], tokenizer: Tokenizer, skip_special_tokens: bool = True
    ) -> None:
        self.texts = texts
        self._patterns = [text.encode() for text in texts]
        self._reach = max(map(len, self._patterns))
        # Special tokens that the text leaves out, but whose names a stop string holds or begins.
        self.hidden = {
            token: name
            for token, name in (tokenizer.special_tokens.items() if skip_special_tokens else ())
            if any(name in text or name.startswith(text) for text in texts)
        }
        self._piece = tokenizer.piece if skip_special_tokens else tokenizer.spelling

    def advance(self, tail: bytes, token: int) -> bytes | None:
        """The next tail, or None if a stop string has appeared."""
        data = tail + (self._piece(token) or self.hidden.get(token, "").encode())
        return None if any(map(data.__contains__, self._patterns)) else data[-self._reach :]


class TextStream:
    """The text of one continuation, piece by piece. Without a tokenizer it is empty."""

    def __init__(self, decoder: Detokenizer | None, stops: StopStrings | None) -> None:
        self._decoder = decoder
        self._stops = stops.texts if stops else ()
        self._hidden = stops.hidden if stops else {}
        self._held = ""
        self._spans: list[tuple[int, int]] = []  # of hidden tokens' names in the held text

    def push(self, tokens: Iterable[int], last: bool) -> str:
        """`last` must be set with the token that completes a stop string."""
        if self._decoder is None:
            return ""
        text = self._held
        for token in tokens:
            text += self._decoder.push(token)
            if name := self._hidden.get(token):
                self._spans.append((len(text), len(text) + len(name)))
                text += name
        if last:
            text += self._decoder.flush()
            end = min((i for i in map(text.find, self._stops) if i >= 0), default=len(text))
        else:
            end = min((start_of_part(text, stop) for stop in self._stops), default=len(text))
        self._held, text = text[end:], text[:end]
        if self._spans:
            for start, stop in reversed(self._spans):
                text = text[:start] + text[stop:]
            self._spans = [(max(a - end, 0), b - end) for a, b in self._spans if b > end]
        return text
