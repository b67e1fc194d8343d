"""Megatron's element-wise fusions."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt3dist.ops.interface import Activation, Norm


@cache
def compiled(fusion: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The training form of a fusion: its forward and backward passes as generated kernels."""
    return torch.compile(fusion, dynamic=True)


def bias_activation(x: Tensor, bias: Tensor | None, activation: Activation | None) -> Tensor:
    """bias_gelu and its siblings. SwiGLU's input is [gate | up]."""
    if bias is not None:
        x = x + bias.to(x.dtype)
    if activation == "swiglu":
        gate, up = x.tensor_split(2, dim=-1)
        return F.silu(gate) * up
    if activation == "squared_relu":
        return F.relu(x).square()
    if activation is not None:
        return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")
    return x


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
