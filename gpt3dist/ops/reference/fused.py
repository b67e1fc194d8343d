"""Megatron's element-wise fusions."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt3dist.ops.interface import ACTIVATIONS, Activation, Alibi, Head, Norm

_SWIGLU_LIMIT = 7.0


def _clamped_gate(x: Tensor) -> Tensor:
    x = x.clamp(max=_SWIGLU_LIMIT)
    return x * torch.sigmoid(1.702 * x)


# A gated activation's function is that of the gate.
_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "squared_relu": lambda x: F.relu(x).square(),
    "swiglu": F.silu,
    "relu": F.relu,
    "geglu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "geglu": F.gelu,
    "clamped_swiglu": _clamped_gate,
}


@cache
def compiled(fusion: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The training form of a fusion: its forward and backward passes as generated kernels."""
    return torch.compile(fusion, dynamic=True)


def bias_activation(x: Tensor, bias: Tensor | None, activation: Activation | None) -> Tensor:
    """bias_gelu and its siblings. A gated activation's input is [gate | up]."""
    if bias is not None:
        x = x + bias.to(x.dtype)
    if activation is None:
        return x
    if ACTIVATIONS[activation].gated:
        gate, up = x.tensor_split(2, dim=-1)
        if activation == "clamped_swiglu":
            up = up.clamp(-_SWIGLU_LIMIT, _SWIGLU_LIMIT) + 1
        return _FUNCTIONS[activation](gate) * up
    return _FUNCTIONS[activation](x)


def dropout(x: Tensor, keep: Tensor | None, probability: float) -> Tensor:
    return x if keep is None else x * keep / (1 - probability)


def bias_dropout_add(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    keep: Tensor | None = None,
    probability: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    x = dropout(x.float() if bias is None else x.float() + bias, keep, probability)
    if scale != 1:
        x = x * scale
    return x if residual is None else x + residual


def gated(x: Tensor, gate: Tensor | None) -> Tensor:
    return x if gate is None else x * gate.sigmoid()


def softcap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def finish_logits(y: Tensor, head: Head) -> Tensor:
    return softcap(
        bias_activation(y if head.scale == 1 else y * head.scale, head.bias, None), head.softcap
    )


def alibi_bias(alibi: Alibi, queries: Tensor, keys: Tensor) -> Tensor:
    """[..., heads, queries, keys], from positions [..., 1, queries, 1] and [..., 1, 1, keys]."""
    slopes = alibi.slopes[:, None, None]
    if alibi.bfloat16:
        return (slopes.bfloat16() * keys.bfloat16()).float() * alibi.scale
    return slopes * alibi.scale * (keys - queries)


def scale_mask_softmax(
    scores: Tensor,
    hidden: Tensor,
    scale: float,
    cap: float = 0.0,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Of [..., heads, queries, keys]. True in `hidden` hides a key.

    A padding row, which sees no key, stays finite.
    """
    scores = bias_activation(softcap(scores.float() * scale, cap), bias, None)
    scores = scores.masked_fill(hidden, torch.finfo(torch.float32).min)
    if sinks is None:
        return torch.softmax(scores, dim=-1)
    sinks = sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.softmax(torch.cat([scores, sinks], -1), dim=-1)[..., :-1]


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    weight, bias = norm.weight.float(), None if norm.bias is None else norm.bias.float()
    if norm.rms:
        return F.rms_norm(x.float(), weight.shape, weight, norm.epsilon)
    return F.layer_norm(x.float(), weight.shape, weight, bias, norm.epsilon)
