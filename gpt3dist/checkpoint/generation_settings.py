"""A checkpoint's generation settings, in transformers' spelling and in ours."""

from collections.abc import Mapping
from typing import Any

from gpt3dist.checkpoint.record import Checkpoint

_SAME_NAME = (
    "max_new_tokens",
    "min_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "length_penalty",
    "early_stopping",
)


def _options_from_hf(settings: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: settings[name] for name in _SAME_NAME if settings.get(name) is not None}
    if settings.get("do_sample") is False:
        options["temperature"] = 0.0
    if stop := settings.get("stop_strings"):
        options["stop"] = [stop] if isinstance(stop, str) else stop
    return options


def _token_ids(value: int | list[int] | None, vocab_size: int) -> tuple[int, ...]:
    """Ids outside the vocabulary are leftovers of a larger model's defaults."""
    ids = value if isinstance(value, list) else [value]
    return tuple(token for token in ids if token is not None and 0 <= token < vocab_size)


def special_ids(checkpoint: Checkpoint) -> dict[str, Any]:
    ends, begin = checkpoint.ends_and_begin()
    return {"bos_token_id": begin, "eos_token_id": ends[0] if len(ends) == 1 else [*ends] or None}


def generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The content of generation_config.json."""
    options = checkpoint.generation
    settings = {name: options[name] for name in _SAME_NAME if name in options}
    sampling = [name for name in ("temperature", "top_k", "top_p", "min_p") if name in settings]
    if sampling:
        settings["do_sample"] = settings.get("temperature") != 0
        if not settings["do_sample"]:
            del settings["temperature"]
    if "stop" in options:
        settings["stop_strings"] = list(options["stop"])
    return settings | special_ids(checkpoint)


def generation_fields(settings: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """The fields of a Checkpoint that a generation_config.json gives."""
    return {
        "eos_ids": _token_ids(settings.get("eos_token_id"), vocab_size),
        "bos_id": next(iter(_token_ids(settings.get("bos_token_id"), vocab_size)), None),
        "generation": _options_from_hf(settings),
    }
