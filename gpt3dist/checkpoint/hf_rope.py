"""RoPE settings as a Hugging Face config.json spells them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from gpt3dist.errors import CheckpointError
from gpt3dist.model.config import MOST_POSITIONS, GPT3Config
from gpt3dist.model.rope import RopeConfig, positive

# The fields that config.json spells as RopeConfig does, for each type.
_HF_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate"),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
_HF_ALIASES = {"su": "longrope", "mrope": "default"}  # mrope's three axes are equal for text
_ORIGINAL = "original_max_position_embeddings"
_WINDOWED = "rope_parameters of sliding_attention"
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", _ORIGINAL)
_HF_KEYS = {
    *(key for keys in _HF_FIELDS.values() for key in keys),
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL),
    *("alpha", "mscale", "mscale_all_dim", "mrope_section", "mrope_interleaved", "finetuned"),
}


def read_rope(
    settings: Mapping[str, Any],
    fields: Mapping[str, Any],
    *,
    partial: bool = False,
    aliases: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """A family's `rope` and `max_positions`. `partial`: its class can rotate part of a head."""
    rope = rope_from_hf(settings, fields["head_size"], aliases)
    if not partial and rope.dims < fields["head_size"]:
        # Such a class ignores the factor for plain RoPE, and fails on it for scaled RoPE.
        if rope.kind != "default":
            family = settings["model_type"]
            raise CheckpointError(f"{family} has no partial_rotary_factor with {rope.kind} RoPE")
        rope = dataclasses.replace(rope, dims=fields["head_size"])
    context = min(rope_context(rope, fields["max_positions"]), MOST_POSITIONS)
    return {"rope": rope, "max_positions": context}


def write_rope(config: GPT3Config, *, partial: bool = False) -> dict[str, Any]:
    """The inverse of `read_rope`."""
    if not (rope := config.rope) or rope.interleaved:
        return {}
    # At the top level as well, where a family's default would otherwise win.
    original = {_ORIGINAL: rope.original_positions} if rope.kind == "longrope" else {}
    return rope_to_hf(rope, config.head_size if partial else None) | original


def full_attention_rope(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a family with `rope_parameters` by layer type: those of the full layers take the usual
    place, and those of the windowed layers move to a key that `read_window_rope` reads."""
    by_type = given.get("rope_parameters") or {}
    if by_type.keys() - {"full_attention", "sliding_attention"}:
        raise CheckpointError(f"rope_parameters must be given by layer type, not as {by_type!r}")
    full = {**(by_type.get("full_attention") or {}), **(given.get("rope_scaling") or {})}
    windowed = by_type.get("sliding_attention")
    return {**given, "rope_scaling": None, "rope_parameters": full, _WINDOWED: windowed}


def read_window_rope(
    settings: Mapping[str, Any], fields: Mapping[str, Any], theta: Any
) -> dict[str, Any]:
    """`window_rope`, whose base is `theta` unless the windowed layers have their own settings."""
    own = {**settings, "rope_parameters": settings[_WINDOWED], "rope_theta": theta}
    full, windowed = (read_rope(part, fields)["rope"] for part in (settings, own))
    differs = windowed != full and fields.get("sliding_windows")
    # In these families max_position_embeddings is the stretched context, even for linear RoPE.
    return {"window_rope": windowed if differs else None, "max_positions": fields["max_positions"]}


def write_window_rope(config: GPT3Config) -> dict[str, Any]:
    """Both layer types' settings, as transformers 5 spells them."""
    if not config.rope:
        return {}
    ropes = {"full_attention": config.rope, "sliding_attention": config.window_rope or config.rope}
    by_type = {
        kind: rope_to_hf(rope).get("rope_scaling", {"rope_type": "default"})
        | {"rope_theta": float(rope.base)}
        for kind, rope in ropes.items()
    }
    return {"rope_parameters": by_type, "max_position_embeddings": config.max_positions}


def rope_from_hf(
    config: Mapping[str, Any], head_size: int, aliases: Mapping[str, str] | None = None
) -> RopeConfig:
    """Read a config.json of transformers 4 or 5. `aliases` are a family's names for RoPE types."""
    entries = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(entries, Mapping):
        raise CheckpointError(f"The RoPE settings must be a JSON object, not {entries!r}")
    outer = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    given = {
        key: value
        for source in (outer, entries, {_ORIGINAL: config.get(_ORIGINAL)})
        for key, value in source.items()
        if value is not None
    }
    name = str(given.get("rope_type", given.get("type", "default")))
    kind = {**_HF_ALIASES, **(aliases or {})}.get(name, name)
    if kind not in _HF_FIELDS:
        known = ", ".join([*_HF_FIELDS, *_HF_ALIASES])
        raise CheckpointError(f"RoPE type {name!r} is not supported; the known types are {known}")
    unknown = given.keys() - _HF_KEYS
    if kind == "default" and given.get("factor", 1) != 1:
        unknown.add("factor")
    if kind != "dynamic" and "alpha" in given:
        unknown.add("alpha")
    if unknown:
        raise CheckpointError(
            f"RoPE type {name!r} with {', '.join(sorted(unknown))} is not supported; "
            "remove the setting from config.json if the model was trained without it"
        )
    part = positive("partial_rotary_factor", given.get("partial_rotary_factor", 1))
    if part > 1:
        raise CheckpointError(f"RoPE's partial_rotary_factor must be at most 1, not {part}")
    return RopeConfig(
        dims=int(head_size * part),
        theta=given.get("rope_theta", 10000.0),
        **_scaling_fields(kind, given, config.get("max_position_embeddings")),
    )


def llama3_scaling(factor: float) -> dict[str, Any]:
    """The RoPE scaling of LLaMA 3.1, of which checkpoints record at most the factor."""
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def rope_context(rope: RopeConfig, max_positions: int) -> int:
    """The usable context of a model whose config.json says `max_position_embeddings`."""
    if rope.kind in ("linear", "dynamic", "yarn") and rope.original_positions:
        return max(max_positions, int(rope.original_positions * rope.factor))
    return max_positions


def _scaling_fields(kind: str, given: dict[str, Any], positions: int | None) -> dict[str, Any]:
    if kind == "default":
        return {}
    if "alpha" in given:
        return {"kind": "ntk", "factor": given["alpha"]}
    fields = {key: given[key] for key in _HF_FIELDS[kind] if key in given}
    fields = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
    original: Any = positions if kind == "dynamic" else given.get(_ORIGINAL, positions)
    if kind in ("yarn", "longrope"):
        original = positive(_ORIGINAL, original)
        if "factor" not in fields:
            fields["factor"] = positive("max_position_embeddings", positions) / original
        growth = math.log(max(positive("factor", fields["factor"]), 1))
        if kind == "longrope":
            magnitude = math.sqrt(1 + growth / math.log(max(original, 2)))
        elif given.get("mscale") and given.get("mscale_all_dim"):
            above, below = (positive(key, given[key]) for key in ("mscale", "mscale_all_dim"))
            magnitude = (0.1 * above * growth + 1) / (0.1 * below * growth + 1)
        else:
            magnitude = 0.1 * growth + 1
        fields.setdefault("attention_factor", magnitude)
    return {"kind": kind, "original_positions": original, "factor": None} | fields


def rope_to_hf(rope: RopeConfig, head_size: int | None = None) -> dict[str, Any]:
    """Entries for config.json, in the spelling that transformers 4 and 5 both read.

    Apply them last: linear and dynamic scaling set `max_position_embeddings` back to the
    unstretched context. `head_size` is needed only where part of a head rotates.
    """
    if rope.interleaved:
        raise CheckpointError(
            "config.json cannot describe interleaved RoPE; reorder the Q and K rows and export "
            "with interleaved=False"
        )
    entries: dict[str, Any] = {"rope_theta": rope.base}
    if head_size not in (None, rope.dims):
        part = rope.dims / head_size
        # Readers truncate head_size * part, so the quotient must not be rounded down.
        exact = int(head_size * part) == rope.dims
        entries["partial_rotary_factor"] = part if exact else math.nextafter(part, 1)
    if rope.kind in ("default", "ntk"):
        return entries
    scaling: dict[str, Any] = {"rope_type": rope.kind}
    for key in _HF_FIELDS[rope.kind]:
        value = getattr(rope, key)
        scaling[key] = list(value) if isinstance(value, tuple) else value
    if rope.kind not in ("linear", "dynamic"):
        scaling[_ORIGINAL] = rope.original_positions
    elif rope.original_positions:
        entries["max_position_embeddings"] = rope.original_positions
    return entries | {"rope_scaling": scaling}
