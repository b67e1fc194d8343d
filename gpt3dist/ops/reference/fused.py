"""Megatron's element-wise fusions."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt3dist.ops.interface import ACTIVATIONS, Activation, Norm

_FUNCTIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "squared_relu": lambda x: F.relu(x).square(),
    "swiglu": F.silu,  # of the gate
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
) -> Tensor:
    x = dropout(x.float() if bias is None else x.float() + bias, keep, probability)
    return x if residual is None else x + residual


def scale_mask_softmax(scores: Tensor, hidden: Tensor, scale: float) -> Tensor:
    """True in `hidden` hides a key. A padding row, which sees no key, stays finite."""
    lowest = torch.finfo(torch.float32).min
    return torch.softmax((scores.float() * scale).masked_fill(hidden, lowest), dim=-1)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    weight, bias = norm.weight.float(), None if norm.bias is None else norm.bias.float()
    if norm.rms:
        return F.rms_norm(x.float(), weight.shape, weight, norm.epsilon)
    return F.layer_norm(x.float(), weight.shape, weight, bias, norm.epsilon)
