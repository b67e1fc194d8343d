"""The settings of a model's mixture-of-experts layers."""

import math
from dataclasses import dataclass

from gpt3dist.ops.experts import Routing

MOST_EXPERTS = 1 << 12  # a mistyped count would fill memory with names of tensors


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig(Routing):
    """The experts have the model's `activation`, and biases if it has `mlp_bias`."""

    ffn_hidden_size: int  # of one routed expert
    router_bias: bool = False
    choice_bias: bool = False  # Megatron's expert_bias, transformers' e_score_correction_bias
    shared_ffn_hidden_size: int = 0  # of the shared expert; 0 for none
    shared_gate: bool = False
    dense_layers: tuple[int, ...] = ()  # those with an ordinary MLP instead

    def __post_init__(self) -> None:
        for name, least in _SIZES.items():
            value = getattr(self, name)
            if type(value) is not int or value < least:
                raise ValueError(
                    f"the experts' {name} must be an integer of at least {least}, not {value!r}"
                )
        if self.count > MOST_EXPERTS:
            raise ValueError(f"a layer can have {MOST_EXPERTS:,} experts, not {self.count:,}")
        if self.scoring not in ("softmax", "sigmoid"):
            raise ValueError(f"experts are scored by softmax or sigmoid, not {self.scoring!r}")
        if type(self.scale) not in (int, float) or not math.isfinite(self.scale):
            raise ValueError(f"the routing weights cannot be scaled by {self.scale!r}")
        if self.shared_gate and not self.shared_ffn_hidden_size:
            raise ValueError("there is a gate for a shared expert, but no shared expert")
        size, extra = divmod(self.count, self.groups)
        if extra or self.top_groups > self.groups:
            raise ValueError(
                f"{self.count} experts cannot form {self.groups} equal groups of which "
                f"{self.top_groups} are chosen"
            )
        if self.group_limited and self.group_score_experts > size:
            raise ValueError(
                f"a group of {size} experts cannot be scored by its best {self.group_score_experts}"
            )
        if self.top_k > size * self.top_groups:
            raise ValueError(f"cannot choose {self.top_k} of {size * self.top_groups} experts")

    def expected_chosen(self, rows: int) -> float:
        """The distinct experts that `rows` rows choose in a layer, if each chooses at random."""
        return self.count * (1 - (1 - self.top_k / self.count) ** rows)


def expert_chunk(width: int) -> int:
    """`Shard.chunk` of an expert's columns, which are far fewer than a dense MLP's.

    Eight chunks, or else four, divide over the usual degrees. Below 128 columns the native back
    end spends as long on rounding a chunk's sum as on multiplying.
    """
    fitting = (n for chunks in (8, 4) for n in (256, 192, 128) if chunks * n <= width)
    return next(fitting, 64 if width >= 256 else 32)


_SIZES = {
    **dict.fromkeys(("count", "top_k", "ffn_hidden_size"), 1),
    **dict.fromkeys(("groups", "top_groups", "group_score_experts"), 1),
    "shared_ffn_hidden_size": 0,
}
