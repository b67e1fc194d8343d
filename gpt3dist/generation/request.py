"""One prompt's way back to its caller."""

import contextlib
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any

from gpt3dist.generation.records import Chunk, Completion, FinishReason, TopLogprobs
from gpt3dist.generation.sampling_params import SamplingParams
from gpt3dist.generation.stopping import TextStream
from gpt3dist.text import Detokenizer


def _announce_cancelled(future: Future[Any]) -> None:
    """`concurrent.futures.wait` and `as_completed` see a cancellation only after this call."""
    if future.cancelled():
        future.set_running_or_notify_cancel()


class Request:
    """The future stays pending until it has a result, so it can be cancelled at any time."""

    def __init__(self, prompt: array, params: SamplingParams, index: int, scoring: bool) -> None:
        self.prompt, self.params, self.index, self.scoring = prompt, params, index, scoring
        room = params.facts.max_positions - len(prompt)
        self.max_new_tokens = 0 if scoring else min(params.max_new_tokens, room)  # new tokens
        self.on_chunk: Callable[[Chunk], None] | None = None
        self.future: Future[list[Any]] = Future()
        self.future.add_done_callback(_announce_cancelled)
        self._results: dict[int, Any] = {}

    def deliver(self, place: int, result: Any, of: int) -> None:
        self._results[place] = result
        if len(self._results) == of:
            with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
                self.future.set_result([self._results[place] for place in range(of)])

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)


class Output:
    """Gathers one continuation's tokens, and streams them if the caller asked for that."""

    def __init__(self, request: Request, sample: int = 0) -> None:
        params = request.params
        self._request, self._sample = request, sample
        self._on_chunk = request.on_chunk
        decoder = None
        if tokenizer := params.facts.tokenizer:
            decoder = Detokenizer(
                tokenizer,
                request.prompt,
                keep_space=params.constraint is not None,
                skip_special_tokens=params.options.skip_special_tokens,
            )
        self._stream = TextStream(decoder, params.stops)
        self._texts: list[str] = []
        self._sent = 0
        self.logprobs: list[float] = []
        self.top_logprobs: list[TopLogprobs] = []

    def update(self, tokens: Sequence[int]) -> None:
        """`tokens` are all that is settled so far."""
        if self._on_chunk and len(tokens) > self._sent:
            self._on_chunk(self._chunk(tokens, None, None))

    def finish(
        self, tokens: Sequence[int], reason: FinishReason, score: float | None = None
    ) -> Completion:
        chunk = self._chunk(tokens, reason, score)
        if self._on_chunk:
            self._on_chunk(chunk)
        logprobs, top_logprobs = self._extras(0)
        text = "".join(self._texts)
        return Completion(
            self._request.index, text, list(tokens), logprobs, score, reason, top_logprobs
        )

    def _chunk(
        self, tokens: Sequence[int], reason: FinishReason | None, score: float | None
    ) -> Chunk:
        new = list(tokens[self._sent :])
        text = self._stream.push(new[:-1] if reason == "eos" else new, last=reason is not None)
        self._texts.append(text)
        logprobs, top_logprobs = self._extras(self._sent)
        self._sent = len(tokens)
        return Chunk(text, new, logprobs, reason, top_logprobs, self._sample, score)

    def _extras(self, start: int) -> tuple[list[float] | None, list[TopLogprobs] | None]:
        options = self._request.params.options
        return (
            self.logprobs[start:] if options.logprobs or options.top_logprobs else None,
            self.top_logprobs[start:] if options.top_logprobs else None,
        )
