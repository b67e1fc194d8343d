"""Rotary position embeddings as a table of cosines and sines.

Frequencies are rounded as transformers rounds them: in fp32, with torch's power function and
order of operations. A last bit of a frequency is worth 0.0005 radians at position 8,000.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from gpt3dist.errors import CheckpointError
from gpt3dist.model.powf import Floats, powf
from gpt3dist.ops.interface import Backend, Rotation
from gpt3dist.ops.plan import Plan

if TYPE_CHECKING:
    from torch import Tensor

RopeKind = Literal["default", "linear", "ntk", "dynamic", "yarn", "longrope", "llama3"]

_BLOCK = 1024  # positions added to a table at a time: about a millisecond of work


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
            positive(name, getattr(self, name))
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
                    positive(name, factor)

    @property
    def base(self) -> float:
        """Of the frequencies: `theta`, which NTK alpha enlarges."""
        if self.kind == "ntk":
            return self.theta * self.factor ** (self.dims / (self.dims - 2))
        return self.theta

    @property
    def switch_length(self) -> int | None:
        """The sequence length beyond which the frequencies change; None if they never do."""
        return self.original_positions if self.kind in ("dynamic", "longrope") else None


def positive(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise CheckpointError(f"RoPE's {name} must be a positive number, not {value!r}")
    return value


class RopeTable:
    """The table that the back ends read, [max_positions + spare entries, 2, pairs] in fp32.

    Entry p is position p as the last of its sequence, which is right for every decoded token. With
    `dynamic` and `longrope`, the earlier tokens of a long prompt take the frequencies of the whole
    prompt instead: those rows get spare entries, which are rewritten for each step. The address
    never changes, since tapes and CUDA graphs hold it.
    """

    def __init__(self, rope: RopeConfig, max_positions: int, step_rows: int, ops: Backend) -> None:
        shape = max_positions + (step_rows if rope.switch_length else 0), 2, rope.dims // 2
        self.rotation, self._convert = Rotation(ops.empty(shape), rope.interleaved), ops.from_numpy
        self._rope, self._max_positions, self._filled = rope, max_positions, 0
        self.extend(1)

    def extend(self, length: int) -> None:
        """Fill the entries of the first `length` positions. Unused positions cost nothing."""
        while self._filled < min(length, self._max_positions):
            block = range(self._filled, min(self._filled + _BLOCK, self._max_positions))
            entries = self._convert(rope_entries(self._rope, block))
            self.rotation.table[block.start : block.stop] = entries
            self._filled = block.stop

    def prepare(self, plan: Plan) -> None:
        """Fill every entry that `plan` reads."""
        self.extend(int(plan.positions.max()) + 1)
        if not self._rope.switch_length:
            return
        lengths = plan.rope_lengths
        for length in set(lengths.tolist()) - {0}:
            rows = lengths == length
            entries = rope_entries(self._rope, plan.positions[rows].tolist(), length)
            self.rotation.table[plan.rope_rows[rows].tolist()] = self._convert(entries)


def rope_table(rope: RopeConfig, positions: Sequence[int], length: int | None = None) -> "Tensor":
    """`rope_entries` as a torch tensor."""
    import torch

    return torch.from_numpy(rope_entries(rope, positions, length))


def rope_entries(rope: RopeConfig, positions: Sequence[int], length: int | None = None) -> Floats:
    """[positions, 2, pairs] in fp32: cosines, then sines, within a sequence of `length` tokens.

    Without `length`, each position is the last of its sequence, as in decoding.
    """
    lengths = [length or 1]
    if length is None and rope.switch_length and len(positions):
        lengths = [max(position + 1, rope.switch_length) for position in positions]
    distinct, rows = np.unique(lengths, return_inverse=True)
    frequencies = _frequencies(rope, distinct)[rows]
    # fp64 functions of the fp32 angle round the same way in every vector lane.
    angles = (_floats(positions)[:, None] * frequencies).astype(np.float64)
    table = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
    return table * np.float32(rope.attention_factor)


@np.errstate(all="ignore")  # equal llama3 factors divide by zero
def _frequencies(rope: RopeConfig, lengths: np.ndarray) -> Floats:
    """[lengths, pairs] radians a position, in a sequence of each length.

    torch divides a number by a tensor as `1 / tensor * number`, so that form is kept here.
    """
    original = rope.original_positions or 0
    bases, stretched = np.full(len(lengths), rope.base, np.float32), lengths > original
    if rope.kind == "dynamic":
        stretch = rope.factor * _floats(lengths[stretched]) / original - (rope.factor - 1)
        bases[stretched] *= _floats([x ** (rope.dims / (rope.dims - 2)) for x in stretch.tolist()])
    distinct, rows = np.unique(bases, return_inverse=True)
    # Positions a radian.
    periods = powf(distinct, _floats(range(0, rope.dims, 2)) / rope.dims)[rows]
    match rope.kind:
        case "linear":
            return 1 / periods / rope.factor
        case "longrope":
            factors = np.where(stretched[:, None], rope.long_factor, rope.short_factor)
            return 1 / (_floats(factors) * periods)
        case "yarn":
            kept = 1 - _yarn_ramp(rope, original)
            return 1 / (rope.factor * periods) * (1 - kept) + 1 / periods * kept
        case "llama3":
            plain, low, high = 1 / periods, rope.low_freq_factor, rope.high_freq_factor
            wavelengths = 1 / plain * (2 * math.pi)
            turns = 1 / wavelengths * original  # over the original context
            kept = np.nan_to_num((turns - low) / (high - low)).clip(0, 1)
            return (1 - kept) * plain / rope.factor + kept * plain
    return 1 / periods


def _floats(values: Any) -> Floats:
    return np.array(values, np.float32)


def _yarn_ramp(rope: RopeConfig, original: int) -> Floats:
    """[pairs]: 0 where a pair turns more than beta_fast times, 1 below beta_slow times."""
    first, last = (
        rope.dims * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(rope.theta))
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.dims - 1)
    return ((_floats(range(rope.dims // 2)) - first) / (last - first or 0.001)).clip(0, 1)
