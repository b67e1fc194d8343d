"""bias_gelu, SwiGLU and their siblings: the epilogue of a matmul."""

import triton
import triton.language as tl
from torch import Tensor

from gpt3dist.ops.interface import Activation
from gpt3dist.ops.triton.gpu import Gpu
from gpt3dist.ops.triton.language import wait_for_inputs

_BLOCK_ROWS, _BLOCK_COLUMNS = 4, 512


@triton.jit
def epilogue(
    x: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """x is fp32 [rows, columns]. For SwiGLU it is the gate, and `bias` is [gate | up]."""
    if bias is not None:
        x += tl.load(bias + column, column < WIDTH, 0.0)
    if ACTIVATION == "swiglu":
        if bias is not None:
            up += tl.load(bias + WIDTH + column, column < WIDTH, 0.0)
        x = x * tl.sigmoid(x) * up
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 = sigmoid(2 y)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "squared_relu":
        x = tl.where(x < 0, 0.0, x * x)  # tl.maximum would hide a NaN
    return x


@triton.jit(do_not_specialize=["rows"])
def bias_activation_kernel(
    product: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    live = (row < rows) & (column < WIDTH)
    source = product + row * (2 * WIDTH if ACTIVATION == "swiglu" else WIDTH) + column
    wait_for_inputs()
    x = tl.load(source, live, 0.0).to(tl.float32)
    up = tl.load(source + WIDTH, live, 0.0).to(tl.float32) if ACTIVATION == "swiglu" else x
    tl.store(out + row * WIDTH + column, epilogue(x, up, bias, column, WIDTH, ACTIVATION), live)


def output_width(outputs: int, activation: Activation | None) -> int:
    return outputs // 2 if activation == "swiglu" else outputs


def bias_activation(
    product: Tensor, bias: Tensor | None, activation: Activation | None, out: Tensor, gpu: Gpu
) -> None:
    """Fills `out`, which may be `product` itself unless the activation is gated."""
    rows, width = out.shape
    bias_activation_kernel[triton.cdiv(rows, _BLOCK_ROWS), triton.cdiv(width, _BLOCK_COLUMNS)](
        *(product, bias, out, rows, width, activation, _BLOCK_ROWS, _BLOCK_COLUMNS),
        launch_pdl=gpu.overlap,
    )
