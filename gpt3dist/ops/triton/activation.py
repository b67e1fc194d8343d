"""bias_gelu, SwiGLU and their siblings: the epilogue of a matmul."""

import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.interface import ACTIVATIONS, Activation
from gpt3dist.ops.triton.gpu import Gpu
from gpt3dist.ops.triton.language import wait_for_inputs

_BLOCK_ROWS, _BLOCK_COLUMNS = 4, 512


@triton.jit
def soft_cap(x: tl.tensor, cap: tl.constexpr) -> tl.tensor:
    """cap * tanh(x / cap). Near zero 2 sigmoid(2 y) - 1 would cancel, so a series serves there."""
    y = x * (1 / cap)
    square = y * y
    series = y * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return cap * tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * y) - 1)


@triton.jit
def epilogue(
    x: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """x is fp32 [rows, columns]. If GATED it is the gate, and `bias` is [gate | up].

    Clamps use tl.where, since tl.maximum would hide a NaN.
    """
    if bias is not None:
        x += tl.load(bias + column, column < WIDTH, 0.0)
        if GATED:
            up += tl.load(bias + WIDTH + column, column < WIDTH, 0.0)
    if ACTIVATION == "swiglu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > 7, 7.0, x)
        x *= tl.sigmoid(1.702 * x)
        up = tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up)) + 1
    elif ACTIVATION == "gelu_tanh" or ACTIVATION == "geglu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(y / 2)) / 2
    elif ACTIVATION == "gelu" or ACTIVATION == "geglu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "squared_relu":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(ACTIVATION is None, "this activation has no Triton kernel")
    return x * up if GATED else x


@triton.jit(do_not_specialize=["rows"])
def bias_activation_kernel(
    product: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    live = (row < rows) & (column < WIDTH)
    source = product + row * (2 * WIDTH if GATED else WIDTH) + column
    wait_for_inputs()
    x = tl.load(source, live, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, live, 0.0).to(tl.float32) if GATED else x
    tl.store(
        out + row * WIDTH + column, epilogue(x, up, bias, column, WIDTH, ACTIVATION, GATED), live
    )


def output_width(outputs: int, activation: Activation | None) -> int:
    return outputs // 2 if activation and ACTIVATIONS[activation].gated else outputs


def bias_activation(
    product: Tensor, bias: Tensor | None, activation: Activation | None, out: Tensor, gpu: Gpu
) -> None:
    """Fills `out`, which may be `product` itself unless the activation is gated."""
    rows, width = out.shape
    bias_activation_kernel[triton.cdiv(rows, _BLOCK_ROWS), triton.cdiv(width, _BLOCK_COLUMNS)](
        *(product, bias, out, rows, width, activation, product.shape[1] != width),
        *(_BLOCK_ROWS, _BLOCK_COLUMNS),
        launch_pdl=gpu.overlap,
    )
