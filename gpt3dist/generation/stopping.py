"""Stop strings, and text that is released only once no stop string can claim it."""

from collections.abc import Iterable, Sequence

from gpt3dist.text import Detokenizer, Tokenizer


class StopStrings:
    """Finds the token that completes a stop string. Its state is a few bytes, so beams fork it."""

    def __init__(self, texts: Sequence[str], tokenizer: Tokenizer) -> None:
        self.texts = texts
        self._patterns = [text.encode() for text in texts]
        self._reach = max(map(len, self._patterns))
        self._piece = tokenizer.piece

    def advance(self, tail: bytes, token: int) -> bytes | None:
        """The next tail, or None if a stop string has appeared."""
        data = tail + self._piece(token)
        return None if any(map(data.__contains__, self._patterns)) else data[-self._reach :]


class TextStream:
    """The text of one continuation, piece by piece. Without a tokenizer it is empty."""

    def __init__(self, decoder: Detokenizer | None, stops: StopStrings | None) -> None:
        self._decoder = decoder
        self._stops = stops.texts if stops else ()
        self._held = ""

    def push(self, tokens: Iterable[int], last: bool) -> str:
        """`last` must be set with the token that completes a stop string."""
        if self._decoder is None:
            return ""
        text = self._held + "".join(map(self._decoder.push, tokens))
        if last:
            text += self._decoder.flush()
            return text[: min((i for i in map(text.find, self._stops) if i >= 0), default=None)]
        safe = min((_start_of_part(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of_part(text: str, stop: str) -> int:
    """Where the longest beginning of `stop` that ends `text` starts."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
