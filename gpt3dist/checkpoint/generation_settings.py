"""A checkpoint's generation settings, in transformers' spelling and in ours.

Every key of transformers' GenerationConfig is in HONOURED, UNSUPPORTED or HARMLESS. Any other key
is a user's own, which transformers does not use either.
"""

from collections.abc import Mapping
from typing import Any

from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.errors import CheckpointError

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
_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")

HONOURED = {
    *(*_SAME_NAME, *_SUPPRESSED, "bad_words_ids", "do_sample", "num_beams", "stop_strings"),
    *("bos_token_id", "eos_token_id"),
}
# Each with the values that ask for nothing. Others are kept under "unsupported", and a request
# that they would apply to is refused; the model still opens, scores and exports.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("typical_p", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("num_beam_groups", "num_return_sequences"), (1,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), (0,)),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "token_healing", "renormalize_logits"), (0,)),
    **dict.fromkeys(("sequence_bias", "force_words_ids", "constraints"), ([], {})),
    **dict.fromkeys(("top_h", "max_time", "dola_layers", "watermarking_config"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), ()),
    "exponential_decay_length_penalty": (),
    "min_length": (0, 1),  # it counts the prompt, which has a token
}
HARMLESS = {
    "max_length",  # the default limit, with the prompt; ours is that of max_new_tokens
    "remove_invalid_values",  # logits that are not finite are an error here
    # What transformers returns, and how it pads.
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "pad_token_id", "decoder_start_token_id"),
    # Speed: its caches, compilation and speculation.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "use_mtp"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("assistant_ensemble_weight", "target_lookbehind", "speculation_type"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("transformers_version", "_from_model_config", "_commit_hash"),
}


def generation_fields(settings: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """The fields of a Checkpoint that a generation_config.json gives."""
    settings = {name: value for name, value in settings.items() if value is not None}

    def ids(name: str) -> list[int]:
        """Ids outside the vocabulary are leftovers of a larger model's defaults."""
        return [t for t in _id_list(name, settings.get(name, [])) if 0 <= t < vocab_size]

    options, ends = _options(settings), ids("eos_token_id")
    options |= {name: ids(name) for name in _SUPPRESSED if ids(name)}
    if not isinstance(words := settings.get("bad_words_ids", []), list):
        raise CheckpointError("the generation setting bad_words_ids must hold lists of token ids")
    bad_words = [
        word
        for word in (_id_list("bad_words_ids", entry) for entry in words)
        # As in transformers, this setting cannot ban an end token.
        if word and 0 <= min(word) <= max(word) < vocab_size and (word[1:] or word[0] not in ends)
    ]
    return {
        "eos_ids": tuple(ends),
        "bos_id": next(iter(ids("bos_token_id")), None),
        "generation": options | ({"bad_words": bad_words} if bad_words else {}),
    }


def _options(settings: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: settings[name] for name in _SAME_NAME if name in settings}
    if settings.get("do_sample") is False:
        options["temperature"] = 0.0
    if stop := settings.get("stop_strings"):
        options["stop"] = [stop] if isinstance(stop, str) else stop
    unsupported = {
        name: settings[name]
        for name, idle in UNSUPPORTED.items()
        if name in settings and settings[name] not in idle
    }
    if "min_new_tokens" in settings:  # which overrides it
        unsupported.pop("min_length", None)
    if settings.get("do_sample"):
        unsupported.pop("penalty_alpha", None)  # contrastive search does not sample
    if (width := settings.get("num_beams", 1)) != 1:
        if settings.get("do_sample"):
            unsupported["num_beams"] = width  # beams that are sampled
        else:
            options["beam_width"] = width
    return options | ({"unsupported": unsupported} if unsupported else {})


def _id_list(name: str, value: Any) -> list[int]:
    ids = [token for token in (value if isinstance(value, list) else [value]) if token is not None]
    if not all(type(token) is int for token in ids):
        raise CheckpointError(f"the generation setting {name} must hold token ids")
    return ids


def special_ids(checkpoint: Checkpoint) -> dict[str, Any]:
    ends, begin = checkpoint.ends_and_begin()
    return {"bos_token_id": begin, "eos_token_id": ends[0] if len(ends) == 1 else [*ends] or None}


def generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """The content of generation_config.json."""
    options = checkpoint.generation
    settings = {name: options[name] for name in (*_SAME_NAME, *_SUPPRESSED) if name in options}
    unsupported = options.get("unsupported", {})
    sampling = settings.keys() & {"temperature", "top_k", "top_p", "min_p"}
    # These two would lose their meaning beside do_sample.
    searches = "beam_width" in options or "penalty_alpha" in unsupported
    if sampling or "num_beams" in unsupported:
        settings["do_sample"] = settings.get("temperature") != 0 and not searches
        if settings.get("temperature") == 0:
            del settings["temperature"]
    renamed = {"stop": "stop_strings", "bad_words": "bad_words_ids", "beam_width": "num_beams"}
    settings |= {theirs: options[ours] for ours, theirs in renamed.items() if ours in options}
    return settings | unsupported | special_ids(checkpoint)
