import dataclasses
from functools import partial

import pytest
import torch

from gpt3dist.ops.interface import ACTIVATIONS, SingleRank
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.ops.reference.int8 import quantize_groups
from gpt3dist.ops.triton import TritonBackend
from gpt3dist.ops.triton.int8 import quantize
from gpt3dist.ops.triton.matmul import SMALL_BATCH_ROWS
from gpt3dist.ops.triton.split_norm import HalfNormed
from gpt3dist.ops.weight import Weight

from .twins import BF16, DEVICE, F16, F32, assert_close, moved, quiet, random_norm

pytestmark = quiet
MANY = SMALL_BATCH_ROWS + 3


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "kind", "adds"),
    [
        (F32, 37, 100, "layer", True),
        (BF16, 3, 2500, "rms", True),
        (F16, 2, 7, "layer", False),
        (BF16, 5, 64, None, True),
        (F32, 0, 64, "rms", True),
    ],
)
def test_add_norm(dtype, rows, width, kind, adds):
    update = (torch.randn(rows, width) + 3).to(dtype)
    bias, residual = (torch.randn(width), torch.randn(rows, width)) if adds else (None, None)
    arguments = update, bias, residual, kind and random_norm(width, kind == "rms")
    normed, total = TritonBackend(dtype, None, DEVICE).add_norm(*map(moved, arguments))
    expected = TorchBackend().add_norm(*arguments)
    assert_close(normed, expected[0], dtype if kind else F32)
    assert torch.equal(total.cpu(), expected[1])


def linear_pair(dtype, quantization, x, weights, bias, activation, chunk=0):
    ours, twin = TritonBackend(dtype, quantization, DEVICE), TorchBackend(F32, quantization)
    ours.gpu = dataclasses.replace(ours.gpu, multiprocessors=max(4, ours.gpu.multiprocessors))
    layout = {"gated": bool(activation) and ACTIVATIONS[activation].gated, "chunk": chunk}
    # torch's division may differ in the last place between devices, and with it an int8 weight.
    matrix = TorchBackend(F32, quantization, DEVICE).matrix(weights, **layout).cpu()
    return (
        ours.linear(moved(x), ours.matrix(weights, **layout), moved(bias), activation),
        twin.linear(x, matrix, bias, activation),
    )


@pytest.mark.parametrize("rows", [1, 3, MANY])
@pytest.mark.parametrize(
    ("dtype", "activation", "biased"),
    [
        (F32, "swiglu", True),
        (F32, "gelu", True),
        (F32, "gelu_tanh", True),
        (BF16, "swiglu", False),
        (BF16, None, True),
        (F16, "squared_relu", False),
        (F32, "relu", True),
        (F32, "geglu", False),
        (F32, "geglu_tanh", True),
        (F32, "clamped_swiglu", True),
    ],
)
def test_linear(dtype, activation, biased, rows):
    depth, width = (70 if dtype == F32 else 300), (261 if rows == MANY else 77)
    weights = [Weight("float", (torch.randn(width, depth) * 0.5).to(dtype)) for _ in range(2)]
    x, bias = torch.randn(rows, depth).to(dtype), torch.randn(2 * width) if biased else None
    actual, expected = linear_pair(dtype, None, x, weights, bias, activation)
    assert actual.dtype == dtype
    assert_close(actual, expected, dtype)


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_a_deep_matmul_is_split_and_wraps_its_buffers(activation):
    weights = [Weight("float", (torch.randn(24, 5000) * 0.02).to(BF16)) for _ in range(2)]
    x = torch.randn(3, 5000).to(BF16)
    assert_close(*linear_pair(BF16, None, x, weights, torch.randn(48), activation), BF16)


@pytest.mark.parametrize("rms", [False, True])
def test_one_row_is_normed_inside_its_matmul(rms):
    arguments = (
        torch.randn(1, 200) + 3,
        torch.randn(200),
        torch.randn(1, 200),
        random_norm(200, rms),
    )
    weights, results = [Weight("float", torch.randn(150, 200))], []
    for ops, move in ((TritonBackend(F32, None, DEVICE), moved), (TorchBackend(), lambda x: x)):
        x, total = ops.add_norm(*map(move, arguments))
        y = ops.linear(x, ops.matrix(weights), None, None)
        results.append((y, total.clone(), ops.add_norm(total, None, x, None)[1]))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "quantization", "rows", "width", "activation", "rms"),
    [
        (F32, None, 2, 150, "swiglu", True),  # three column tiles, the last partly filled
        (BF16, None, SMALL_BATCH_ROWS, 64, None, True),
        (F32, "int4", 3, 128, "gelu", True),
        (F16, None, 3, 64, None, True),  # this and the next are not split
        (F32, None, 3, 64, None, False),
    ],
)
def test_a_few_rows_are_normed_by_the_matmuls_on_both_sides(
    dtype, quantization, rows, width, activation, rms
):
    x, norm = torch.randn(rows, 256).to(dtype), random_norm(width, rms)
    residual, bias, up_bias = torch.randn(rows, width), torch.randn(width), torch.randn(80)
    residual[0, 5], norm.weight[5] = 1e5, 2  # a massive activation, beyond fp16
    down, *up = (
        Weight("float", (torch.randn(shape) * 0.1).to(dtype))
        for shape in [(width, 256), (40, width), (40, width)]
    )
    ours, results = TritonBackend(dtype, quantization, DEVICE), []
    ours.gpu = dataclasses.replace(ours.gpu, multiprocessors=max(4, ours.gpu.multiprocessors))
    for ops, move in (ours, moved), (TorchBackend(F32, quantization), lambda x: x):
        update = ops.row_parallel(move(x), ops.matrix([down]), SingleRank())
        normed, total = ops.add_norm(update, *map(move, (bias, residual, norm)), 0.5)
        assert isinstance(normed, HalfNormed) == (ops is ours and rms and dtype != F16)
        matrix = ops.matrix(up, gated=activation == "swiglu")
        y = ops.linear(normed, matrix, move(up_bias), activation)
        results.append((y, total, ops.add_norm(torch.zeros_like(total), None, normed, None)[1]))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize(
    ("rows", "chunk", "activation", "stored"),
    [
        (1, 0, "swiglu", False),
        (1, 24, None, False),
        (3, 0, "swiglu", False),
        (70, 24, None, False),
        (260, 0, "swiglu", False),
        (5, 80, "gelu_tanh", True),
    ],
)
def test_int8_linear(rows, chunk, activation, stored):
    x = torch.randn(rows, 150)
    x[:, 3] *= 30
    weights = [Weight("float", torch.randn(70, 150)) for _ in range(2)]
    if stored:
        weights = [
            Weight(
                "int8", torch.randint(-127, 128, (140, 150), dtype=torch.int8), torch.rand(140, 1)
            )
        ]
    assert_close(*linear_pair(BF16, "int8", x, weights, torch.randn(140), activation, chunk))


def test_quantize_rounds_as_the_twin_does():
    x, gpu = torch.randn(9, 150), TritonBackend(device=DEVICE).gpu
    x[0], x[1, :6] = 0, torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -3.5])
    for actual, expected in zip(quantize(moved(x), 64, gpu), quantize_groups(x, 64), strict=True):
        assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_nan_is_not_lost(quantization, rows):
    x = torch.randn(rows, 40)
    x[-1, 5] = torch.nan
    weights = [Weight("float", torch.randn(8, 40))]
    actual, _ = linear_pair(F32, quantization, x, weights, None, "squared_relu")
    assert actual[:-1].isfinite().all() and not actual[-1].isfinite().any()


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(("rows", "outputs", "depth"), [(0, 8, 32), (2, 0, 32), (2, 8, 0)])
def test_empty_matmuls(quantization, rows, outputs, depth):
    x, weights = torch.randn(rows, depth), [Weight("float", torch.randn(outputs, depth))]
    assert_close(*linear_pair(F32, quantization, x, weights, None, None))


@pytest.mark.parametrize("rows", [1, 2, MANY])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_logits_never_pass_through_half_precision(dtype, rows):
    x, table = (300 * torch.randn(rows, 48)).to(dtype), (300 * torch.randn(37, 48)).to(dtype)
    ops = TritonBackend(dtype, None, DEVICE)
    logits = ops.logits(moved(x), ops.table(Weight("float", table), head=True), SingleRank(), [37])
    assert_close(logits, x.double() @ table.double().T, F32)


def test_fp32_stays_exact_when_the_process_allows_tf32(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    x, weights = torch.randn(MANY + 64, 64), [Weight("float", torch.randn(24, 64))]
    assert_close(*linear_pair(F32, None, x, weights, None, None))
