"""Megatron-LM's PUT /api."""

from typing import Any

from gpt3dist.arguments import FLAG, integer, number
from gpt3dist.generation.options import OPTIONS, check_options
from gpt3dist.generation.records import Completion, Score
from gpt3dist.server.call import Call, Work, read
from gpt3dist.server.model import ServedModel

_RETIRED = {"max_len": "tokens_to_generate", "sentences": "prompts"}
# This interface has its own defaults, so none may come from the checkpoint's settings.
_NEUTRAL = {"ignore_settings": "all"}
# Our options that Megatron-LM lacks and that its reply has room for.
_OURS = {
    *("bad_words", "suppress_tokens", "begin_suppress_tokens", "min_new_tokens"),
    *("repetition_penalty", "no_repeat_ngram_size", "stop", "min_p", "skip_special_tokens"),
    *("presence_penalty", "frequency_penalty", "logit_bias"),
}
_SHARED = {
    *("temperature", "top_k", "top_p", "top_p_decay", "top_p_bound", "logprobs", "beam_width"),
    *("length_penalty", "stop_on_eol", "stop_on_double_eol", "prevent_newline_after_colon"),
}


class MegatronCall(Call):
    def __init__(self, model: ServedModel, body: dict[str, Any]) -> None:
        for old, new in _RETIRED.items():
            if old in body:
                raise ValueError(f"{old} is no longer used; replace it with {new}")
        for name in sorted(body.keys() & OPTIONS.keys() - _OURS - _SHARED):
            raise ValueError(f"{name} is not a field of /api; /v1/completions takes it")
        prompts = body.get("prompts")
        if not (prompts and isinstance(prompts, list) and {*map(type, prompts)} == {str}):
            raise ValueError("prompts must be a list of one or more strings")
        self.model, self.prompts = model, prompts
        self.may_log = not read(body, "no_log", FLAG, False)
        self._add_bos = read(body, "add_BOS", FLAG, False)
        if not (self._add_bos or all(prompts)):
            raise ValueError("an empty prompt needs add_BOS")
        if self._add_bos and model.tokenizer.eos_id is None:
            raise ValueError("add_BOS needs an end-of-document token, and this tokenizer has none")

        count = read(body, "tokens_to_generate", integer(0), 64)
        sampling, beams = _sampling(body), _beams(body, model)
        if beams and len(prompts) > 1:
            raise ValueError(f"beam_width takes one prompt, not {len(prompts)}")
        if not count and (beams or not sampling["logprobs"]):
            raise ValueError("tokens_to_generate 0 scores: it needs logprobs, and no beam_width")
        colon = {"prevent_newline_after_colon": read(body, "prevent_newline_after_colon", FLAG)}
        ours = {name: body[name] for name in body.keys() & _OURS}
        self.options = check_options(_NEUTRAL | colon | (beams or sampling) | ours)
        self.options["max_new_tokens"] = self._count = count

    def prepare(self) -> Work:
        prompts = self.model.encode(self.prompts, self._encode)
        return Work(prompts, self.options, self._count, self.options.get("logprobs", False))

    def reply(
        self, work: Work, scores: list[Score], completions: list[Completion]
    ) -> dict[str, Any]:
        if "beam_width" in self.options:
            ended = [c.tokens[:-1] if c.finish_reason == "eos" else c.tokens for c in completions]
            texts = self._texts([work.prompts[0] + tokens for tokens in ended])
            return texts | {"scores": [completion.score for completion in completions]}
        rows, logprobs = list(work.prompts), [score.logprobs for score in scores]
        for index, completion in enumerate(completions):
            rows[index] = rows[index] + completion.tokens
            if completion.logprobs is not None:
                logprobs[index] = logprobs[index] + completion.logprobs
        return self._texts(rows) | {"logprobs": logprobs or None}

    def _encode(self, prompt: str) -> list[int]:
        model, count = self.model, self._count
        start: list[Any] = [model.tokenizer.eos_id] if self._add_bos else []
        tokens = start + (model.generator.encode(prompt) if prompt else [])
        if len(tokens) + count > model.context and "beam_width" not in self.options:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens and tokens_to_generate is {count}, which "
                f"together exceed the model's context of {model.context}"
            )
        return tokens

    def _texts(self, rows: list[list[int]]) -> dict[str, Any]:
        spelled = [self.model.pieces(row) for row in rows]
        texts = [b"".join(row).decode(errors="replace") for row in spelled]
        if self.options.get("skip_special_tokens"):
            texts = [*map(self.model.tokenizer.decode, rows)]
        return {
            "text": texts,
            "segments": [[piece.decode(errors="replace") for piece in row] for row in spelled],
        }


def _sampling(body: dict[str, Any]) -> dict[str, Any]:
    temperature = body.get("temperature", 1.0)
    if type(temperature) not in (int, float) or not 0 < temperature <= 100:
        raise ValueError("temperature must be above 0 and at most 100; top_k 1 is greedy")
    top_k = read(body, "top_k", integer(0, 1000), 0)
    top_p, decay, bound = (
        read(body, name, number(0, 1), 0) for name in ("top_p", "top_p_decay", "top_p_bound")
    )
    if top_k and top_p:
        raise ValueError("top_k and top_p cannot both be set")
    if decay and not top_p:
        raise ValueError("top_p_decay needs top_p")
    if "top_p_bound" in body and not 0 < bound <= top_p:
        raise ValueError("top_p_bound must be above 0 and at most top_p")
    flags = {
        name: read(body, name, FLAG, False)
        for name in ("logprobs", "stop_on_eol", "stop_on_double_eol")
    }
    return flags | {
        "temperature": 0 if top_k == 1 else temperature,
        "top_k": top_k,
        "top_p": top_p or 1,
        "top_p_decay": decay or 1,
        "top_p_bound": bound,
        "seed": read(body, "random_seed", integer(0, 2**128)),
        "ignore_eos": flags["stop_on_eol"] or flags["stop_on_double_eol"],  # they replace it
    }


def _beams(body: dict[str, Any], model: ServedModel) -> dict[str, Any] | None:
    width = read(body, "beam_width", OPTIONS["beam_width"]["kind"])
    penalty = read(body, "length_penalty", OPTIONS["length_penalty"]["kind"], 1.0)
    stop = read(body, "stop_token", integer(0))
    if width is None:
        return None
    if stop is not None:
        integer(0, model.generator.config.vocab_size - 1).check("stop_token", stop)
    return {
        "beam_width": width,
        "n": width,
        "length_penalty": penalty,
        "early_stopping": False,
        "ignore_eos": stop is not None,
        "stop_token_ids": stop,
    }
