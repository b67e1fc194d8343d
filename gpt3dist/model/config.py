"""The shape and arithmetic of a model."""

from dataclasses import dataclass
from typing import Literal

from gpt3dist.model.rope import RopeConfig
from gpt3dist.ops.interface import ACTIVATIONS, Activation

MOST_HEADS = 1 << 16  # a mistyped count would fill memory with a table for each head
MOST_POSITIONS = 1 << 24  # RoPE takes positions in fp32, which holds no larger integer exactly


@dataclass(frozen=True, kw_only=True)
class GPT3Config:
    """The defaults are GPT-3's."""

    vocab_size: int  # without padding rows
    hidden_size: int
    ffn_hidden_size: int
    num_layers: int
    num_attention_heads: int
    num_kv_heads: int
    head_size: int
    max_positions: int
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # as stored
    quantization: Literal["int8"] | None = None  # as stored

    rope: RopeConfig | None = None  # None means learned positions
    normalization: Literal["layernorm", "rmsnorm"] = "layernorm"
    norm_epsilon: float = 1e-5
    activation: Activation = "gelu_tanh"
    qkv_bias: bool = True
    dense_bias: bool = True
    mlp_bias: bool = True
    tied_head: bool = True
    qk_norm: bool = False  # the model's kind of norm on each query and key head
    post_layernorm_residual: bool = False
    attention_scale: float | None = None  # None means 1 / sqrt(head_size)
    scale_by_inverse_layer: bool = False  # scores really are divided by the layer number
    sliding_windows: tuple[int, ...] = ()  # one a layer, 0 for none; empty if no layer has one

    # Megatron's guards against fp16 overflow, for training in 16 bits. When generating, scores
    # and residuals are always fp32, which gives the result that these ask for.
    query_key_layer_scaling: bool = False
    fp32_residual: bool = False

    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in _SIZES:
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be in {list(ACTIVATIONS)}, not {self.activation!r}")
        if self.num_attention_heads > MOST_HEADS:
            raise ValueError(f"num_attention_heads must be at most {MOST_HEADS:,}")
        if self.max_positions > MOST_POSITIONS:
            raise ValueError(
                f"max_position_embeddings must be at most {MOST_POSITIONS:,}, "
                f"not {self.max_positions:,}"
            )
        for window in self.sliding_windows:
            if type(window) is not int or not 0 <= window <= MOST_POSITIONS:
                raise ValueError(f"a sliding window cannot be {window!r} tokens long")
        if self.num_attention_heads % self.num_kv_heads:
            raise ValueError(
                f"{self.num_attention_heads} attention heads cannot share "
                f"{self.num_kv_heads} key-value heads evenly"
            )

    @property
    def gated(self) -> bool:
        """Whether the MLP has a gate projection beside its up projection."""
        return ACTIVATIONS[self.activation].gated

    @property
    def learned_positions(self) -> bool:
        return self.rope is None

    def score_scale(self, layer: int) -> float:
        scale = self.head_size**-0.5 if self.attention_scale is None else self.attention_scale
        return scale / (layer + 1) if self.scale_by_inverse_layer else scale


_SIZES = (
    "vocab_size",
    "hidden_size",
    "ffn_hidden_size",
    "num_layers",
    "num_attention_heads",
    "num_kv_heads",
    "head_size",
    "max_positions",
)
