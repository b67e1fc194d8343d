"""OpenAI's completions and chat completions."""

import json
import secrets
import time
from abc import abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from gpt3dist.arguments import FLAG, integer
from gpt3dist.generation.options import CONSTRAINTS, MAX_TOP_LOGPROBS
from gpt3dist.generation.records import Chunk, Completion, Score
from gpt3dist.server.call import Call, Work, read
from gpt3dist.server.job import Job
from gpt3dist.server.model import ServedModel
from gpt3dist.server.openai_choices import ChatChoice, Json, Part, TextChoice
from gpt3dist.server.openai_fields import plain_messages, shared_options

_COUNT_NAMES = "max_tokens", "max_completion_tokens", "max_new_tokens"
_COMPLETION_TOKENS = 16  # OpenAI's default


def event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


class OpenAICall(Call):
    _id_prefix: str
    _objects: tuple[str, str]  # the names of a whole reply and of a chunk
    _fewest_tokens: int

    def __init__(self, model: ServedModel, body: Json) -> None:
        self.model = model
        fields = {name: value for name, value in body.items() if value is not None}
        self.stream: bool = FLAG.check("stream", fields.pop("stream", False))
        if not isinstance(stream_options := fields.pop("stream_options", {}), dict):
            raise ValueError("stream_options must be an object")
        self._stream_usage = stream_options.get("include_usage")
        kind = integer(self._fewest_tokens)
        counts = {kind.check(name, fields.pop(name)) for name in _COUNT_NAMES if name in fields}
        if len(counts) > 1:
            raise ValueError(f"{', '.join(_COUNT_NAMES)} mean the same; give one of them")
        self._count = min(counts, default=None)
        self._take(fields)
        self.options = model.with_defaults({"n": 1} | shared_options(fields))
        self._n: int = self.options["n"]

    def reply(self, work: Work, scores: list[Score], completions: list[Completion]) -> Json:
        parts: list[Part] = [*completions] or [*self._nothing(work)]
        # A beam search can return fewer than n, so places are counted within each prompt.
        owners = [c.index for c in completions] or [i // self._n for i in range(len(parts))]
        choices = [
            self._choice(work, scores, owner, place - owners.index(owner)).add(part)
            for place, (owner, part) in enumerate(zip(owners, parts, strict=True))
        ]
        usage = _usage(work, sum(len(part.tokens) for part in parts))
        return self._head() | {"choices": choices, "usage": usage}

    async def events(self, work: Work, job: Job) -> AsyncIterator[str]:
        """Server-sent events, as many at once as are ready."""
        head, scores, n = self._head(), await job.scores(), self._n
        choices = [
            self._choice(work, scores, *divmod(place, n)) for place in range(len(work.prompts) * n)
        ]
        start = f'data: {json.dumps(head)[:-1]}, "choices": ['  # the same for every chunk

        def chunk_event(place: int, chunk: Chunk) -> str:
            return f"{start}{json.dumps(choices[place].add(chunk))}]}}\n\n"

        if not work.new_tokens:
            yield "".join(chunk_event(*pair) for pair in enumerate(self._nothing(work)))
        async for batch in job.chunks():
            yield "".join([chunk_event(owner * n + chunk.sample, chunk) for owner, chunk in batch])
        usage = event(head | {"choices": [], "usage": _usage(work, job.generated)})
        yield f"{usage if self._stream_usage else ''}data: [DONE]\n\n"

    def _head(self) -> Json:
        return {
            "id": f"{self._id_prefix}-{secrets.token_hex(12)}",
            "object": self._objects[self.stream],
            "created": int(time.time()),
            "model": self.model.name,
        }

    def _nothing(self, work: Work) -> list[Chunk]:
        """The continuations of max_tokens 0."""
        logprobs: list[float] | None = [] if self.options.get("logprobs") else None
        return [Chunk("", [], logprobs, "length")] * (len(work.prompts) * self._n)

    @abstractmethod
    def _take(self, fields: Json) -> None:
        """Remove the route's own fields, or put options in their place."""

    @abstractmethod
    def _choice(
        self, work: Work, scores: list[Score], owner: int, sample: int
    ) -> TextChoice | ChatChoice: ...


class CompletionCall(OpenAICall):
    _id_prefix, _objects, _fewest_tokens = "cmpl", ("text_completion", "text_completion"), 0

    def prepare(self) -> Work:
        prompts = self.model.encode(self.prompts, self.model.generator.encode)
        options, count = self.options, self._count
        if count is None and options.keys() & CONSTRAINTS:  # which say where the text ends
            count = self.model.generator.most_new_tokens(**options)
        else:
            count = _COMPLETION_TOKENS if count is None else count
            options = options | {"max_new_tokens": count}
        return Work(prompts, options, count, score=self._echo and "logprobs" in options)

    def _take(self, fields: Json) -> None:
        match prompt := fields.pop("prompt", None):
            case str() | [int(), *_]:
                self.prompts = [prompt]
            case [str() | [int(), *_], *_]:
                self.prompts = list(prompt)
            case _:
                raise ValueError("prompt must be a string, token ids, or a list of either")
        self._echo: bool = FLAG.check("echo", fields.pop("echo", False))
        if "top_logprobs" in fields:
            raise ValueError("top_logprobs is for chat; here logprobs is the number to return")
        if (count := read(fields, "logprobs", integer(0, MAX_TOP_LOGPROBS))) is not None:
            fields.update(logprobs=True, top_logprobs=count)

    def _choice(self, work: Work, scores: list[Score], owner: int, sample: int) -> TextChoice:
        sent, score = self.prompts[owner], scores[owner] if scores else None
        text = sent if isinstance(sent, str) else None
        index = owner * self._n + sample
        skips = self.options.get("skip_special_tokens", not self.options.keys() & CONSTRAINTS)
        return TextChoice(self.model, index, work.prompts[owner], text, self._echo, score, skips)


class ChatCall(OpenAICall):
    _id_prefix, _fewest_tokens = "chatcmpl", 1
    _objects = "chat.completion", "chat.completion.chunk"

    def prepare(self) -> Work:
        allowed = self.options.get("allow_special_tokens", False)
        prompt = self.model.generator.encode(self.prompts[0], allow_special_tokens=allowed)
        count = self._count or self.model.most_new_tokens(len(prompt), self.options)
        options = self.options | {"max_new_tokens": count}
        return Work([prompt], options, count, score=False, open_ended=self._count is None)

    def _take(self, fields: Json) -> None:
        self.prompts = [plain_messages(fields.pop("messages", None))]

    def _choice(self, work: Work, scores: list[Score], owner: int, sample: int) -> ChatChoice:
        return ChatChoice(self.model, sample, "delta" if self.stream else "message")


def _usage(work: Work, generated: int) -> dict[str, Any]:
    given = sum(map(len, work.prompts))
    return {
        "prompt_tokens": given,
        "completion_tokens": generated,
        "total_tokens": given + generated,
    }
