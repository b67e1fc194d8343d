"""Megatron's element-wise fusions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpt3dist.ops.interface import Activation, Norm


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


def bias_dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    x = x.float() if bias is None else x.float() + bias
    return x if residual is None else x + residual


def scale_mask_softmax(scores: Tensor, hidden: Tensor, scale: float) -> Tensor:
    """True in `hidden` hides a key."""
    return torch.softmax((scores.float() * scale).masked_fill(hidden, -torch.inf), dim=-1)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.rms:
        return F.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.epsilon)
    return F.layer_norm(x.float(), norm.weight.shape, norm.weight, norm.bias, norm.epsilon)
