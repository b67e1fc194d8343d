"""Rotary position embeddings as a table with one entry a position.

Frequencies are rounded as transformers rounds them: in fp32, by torch, in the same order of
operations. A last bit of a frequency is worth 0.0005 radians at position 8,000.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from gpt3dist.errors import CheckpointError

RopeKind = Literal["default", "linear", "ntk", "dynamic", "yarn", "longrope", "llama3"]


@dataclass(frozen=True, kw_only=True)
class RopeConfig:
    dims: int  # leading channels of a head that rotate
    theta: float = 10000.0
    interleaved: bool = False  # pairs (2j, 2j + 1) rather than (j, j + dims / 2)
    kind: RopeKind = "default"
    factor: float = 1.0  # how far the context is stretched; alpha for "ntk"
    original_positions: int | None = None  # the context before stretching
    attention_factor: float = 1.0  # multiplies cosines and sines (yarn, longrope)
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()  # longrope, one a pair
    long_factor: tuple[float, ...] = ()
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        if self.kind not in get_args(RopeKind):
            raise CheckpointError(f"RoPE kind {self.kind!r} is not one of {get_args(RopeKind)}")
        least = 4 if self.kind in ("ntk", "dynamic") else 2
        if self.dims < least or self.dims % 2:
            raise CheckpointError(
                f"RoPE needs an even number of channels, {least} or more, not {self.dims}"
            )
        numbers = ["theta", "factor", "attention_factor", "beta_fast", "beta_slow"]
        numbers += ["low_freq_factor", "high_freq_factor"]
        if self.kind in ("dynamic", "yarn", "longrope", "llama3"):
            numbers.append("original_positions")
        for name in numbers:
            _positive(name, getattr(self, name))
        if self.kind == "yarn" and self.theta <= 1:
            raise CheckpointError(f"YaRN needs a theta above 1, not {self.theta}")
        if self.kind == "llama3" and self.high_freq_factor < self.low_freq_factor:
            raise CheckpointError("RoPE's high_freq_factor is below its low_freq_factor")
        if self.kind == "longrope":
            for name in ("short_factor", "long_factor"):
                factors = getattr(self, name)
                if not isinstance(factors, tuple) or len(factors) != self.dims // 2:
                    raise CheckpointError(f"RoPE's {name} must hold {self.dims // 2} numbers")
                for factor in factors:
                    _positive(name, factor)


def _positive(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CheckpointError(f"RoPE's {name} must be a positive number, not {value!r}")
    return value


def rope_table(rope: RopeConfig, positions: range) -> Tensor:
    """[positions, 2, pairs] in fp32: cosines, then sines. An entry depends on its position only."""
    frequencies = np.tile(_frequencies(rope, 1).numpy(), (len(positions), 1))
    if rope.kind in ("dynamic", "longrope"):
        for row, position in enumerate(positions):
            if position >= (rope.original_positions or 0):
                frequencies[row] = _frequencies(rope, position + 1).numpy()
    # fp64 functions of the fp32 angle round the same way in every vector lane.
    angles = (np.array(positions, np.float32)[:, None] * frequencies).astype(np.float64)
    table = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    return torch.from_numpy(table * np.float32(rope.attention_factor))


def rope_context(rope: RopeConfig, max_positions: int) -> int:
    """The usable context of a model whose config.json says `max_position_embeddings`."""
    if rope.kind in ("linear", "dynamic", "yarn") and rope.original_positions:
        return max(max_positions, int(rope.original_positions * rope.factor))
    return max_positions


def _frequencies(rope: RopeConfig, length: int) -> Tensor:
    """[pairs] radians a position, for the last token of a sequence of `length`."""
    original = rope.original_positions or 0
    base: float | Tensor = _base(rope)
    if rope.kind == "dynamic" and length > original:
        stretch = rope.factor * _floats(length) / original - (rope.factor - 1)
        base = base * stretch ** (rope.dims / (rope.dims - 2))
    periods = base ** (_floats(range(0, rope.dims, 2)) / rope.dims)  # positions a radian
    match rope.kind:
        case "linear":
            return 1 / periods / rope.factor
        case "longrope":
            factors = rope.long_factor if length > original else rope.short_factor
            return 1 / (_floats(factors) * periods)
        case "yarn":
            kept = 1 - _yarn_ramp(rope, original)
            return 1 / (rope.factor * periods) * (1 - kept) + 1 / periods * kept
        case "llama3":
            plain, low, high = 1 / periods, rope.low_freq_factor, rope.high_freq_factor
            turns = original / (2 * math.pi / plain)  # over the original context
            kept = ((turns - low) / (high - low)).nan_to_num().clamp(0, 1)
            return (1 - kept) * plain / rope.factor + kept * plain
    return 1 / periods


def _floats(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _base(rope: RopeConfig) -> float:
    if rope.kind == "ntk":
        return rope.theta * rope.factor ** (rope.dims / (rope.dims - 2))
    return rope.theta


def _yarn_ramp(rope: RopeConfig, original: int) -> Tensor:
    """[pairs]: 0 where a pair turns more than beta_fast times, 1 below beta_slow times."""
    first, last = (
        rope.dims * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(rope.theta))
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    return ((_floats(range(rope.dims // 2)) - first) / (last - first or 0.001)).clamp(0, 1)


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
_HF_KEYS = {
    *(key for keys in _HF_FIELDS.values() for key in keys),
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", _ORIGINAL),
    *("alpha", "mscale", "mscale_all_dim", "mrope_section", "mrope_interleaved", "finetuned"),
}


def rope_from_hf(config: Mapping[str, Any], head_size: int) -> RopeConfig:
    """Read a config.json in the spelling of transformers 4 or 5."""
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
    kind = _HF_ALIASES.get(name, name)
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
    part = _positive("partial_rotary_factor", given.get("partial_rotary_factor", 1))
    if part > 1:
        raise CheckpointError(f"RoPE's partial_rotary_factor must be at most 1, not {part}")
    return RopeConfig(
        dims=int(head_size * part),
        theta=given.get("rope_theta", 10000.0),
        **_scaling_fields(kind, given, config.get("max_position_embeddings")),
    )


def _scaling_fields(kind: str, given: dict[str, Any], positions: int | None) -> dict[str, Any]:
    if kind == "default":
        return {}
    if "alpha" in given:
        return {"kind": "ntk", "factor": given["alpha"]}
    fields = {key: given[key] for key in _HF_FIELDS[kind] if key in given}
    fields = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
    original: Any = positions if kind == "dynamic" else given.get(_ORIGINAL, positions)
    if kind in ("yarn", "longrope"):
        original = _positive(_ORIGINAL, original)
        if "factor" not in fields:
            fields["factor"] = _positive("max_position_embeddings", positions) / original
        growth = math.log(max(_positive("factor", fields["factor"]), 1))
        if kind == "longrope":
            magnitude = math.sqrt(1 + growth / math.log(max(original, 2)))
        elif given.get("mscale") and given.get("mscale_all_dim"):
            above, below = (_positive(key, given[key]) for key in ("mscale", "mscale_all_dim"))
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
    entries: dict[str, Any] = {"rope_theta": _base(rope)}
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
