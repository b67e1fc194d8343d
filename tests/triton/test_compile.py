"""Kernels compile for real cards, with the arguments that real launches give them."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from gpt3dist.ops.interface import Attention, KVShape, Norm, Rotation, Weight
from gpt3dist.ops.selection import Heirs
from gpt3dist.ops.triton import TritonBackend, backend, draw, relay
from gpt3dist.ops.triton.batch import DeviceBatch, lay_out
from gpt3dist.ops.triton.kv import copy_pages
from gpt3dist.ops.triton.product import SMALL_BATCH_ROWS
from gpt3dist.ops.triton.transfer import upload

from .plans import make_plan

SHARED_MEMORY = 99 * 1024  # a block's limit on the smallest cards since Ampere


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Turns each launch into a compilation for one architecture, and lists the results."""
    kernels, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        kernels.append(run(kernel, *args, warmup=True, **options))

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(backend, "INTERPRETED", True)
    with torch.no_grad():
        yield kernels
    for kernel in kernels:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY, kernel.name
        assert f".target sm_{request.param}" in kernel.asm["ptx"]
        assert not re.search(r"mma\S*tf32", kernel.asm["ptx"]), kernel.name


def names(kernels):
    return {kernel.name.removesuffix("_kernel") for kernel in kernels}


def layer_step(ops, heads, size, activation, rope):
    """One layer's launches for a step with a prompt and two beams."""
    width = len(heads) * size
    vector = torch.empty(width)
    norm = Norm(vector, None if rope else vector, 1e-5, rope)
    head_norm = norm._replace(weight=vector[:size]) if rope else None
    rotation = Rotation(torch.empty(64, 2, size // 2), False) if rope else None
    spec = Attention(0, size, heads, 0.1, 0, rotation, head_norm, head_norm)
    memory = ops.kv_memory(KVShape(1, spec.kv_heads, size), 8)
    plan = make_plan([(0, 9, [0]), (40, 1, [1, 2, 3]), (40, 1, [1, 2, 4])], copies=[3, 4])
    batch = DeviceBatch(upload(lay_out(plan), memory.device), memory)
    copy_pages(memory, batch.step.copies)
    qkv = torch.empty(plan.rows, width + 2 * spec.kv_heads * size, dtype=ops.activations)
    ops.attention(batch, qkv, spec, False)
    x = torch.zeros(SMALL_BATCH_ROWS + 1, width)
    x, _ = ops.add_norm(x, vector, x, norm)
    matrix = ops.matrix([Weight(torch.zeros(128, width))])
    for rows in (x[:1], x.zero_()):
        ops.linear(rows, matrix, None if rope else vector, activation)
    ops.partial_linear(x[:1], matrix)


@pytest.mark.parametrize(
    ("dtype", "heads", "size", "activation", "rope"),
    [
        (torch.bfloat16, tuple(head // 4 for head in range(32)), 128, "swiglu", True),
        (torch.float16, tuple(range(32)), 80, "gelu_tanh", False),
        (torch.float32, tuple(range(12)), 64, "gelu", False),
    ],
    ids=["llama-bf16", "gpt-fp16", "gpt-fp32"],
)
def test_layers(compiled, dtype, heads, size, activation, rope):
    layer_step(TritonBackend(dtype, None, "cpu"), heads, size, activation, rope)
    assert names(compiled) == {
        *("copy_pages", "write_kv", "attention", "merge"),
        *("add_norm", "product", "bias_activation"),
    }
    for kernel in compiled:
        if dtype != torch.float32 and kernel.name in ("attention_kernel", "product_kernel"):
            assert "mma" in kernel.asm["ptx"] and "cp.async" in kernel.asm["ptx"], kernel.name


def test_int8(compiled):
    ops, weight = TritonBackend(torch.bfloat16, "int8", "cpu"), Weight(torch.zeros(256, 512))
    ops.linear(torch.zeros(1, 512), ops.matrix([weight]), None, "swiglu")
    ops.partial_linear(torch.zeros(99, 512), ops.matrix([weight], chunk=256))
    assert names(compiled) == {"quantize", "product"}
    assert all(".s8.s8" in k.asm["ptx"] for k in compiled if k.name == "product_kernel")


def test_selection(compiled):
    values, ints, floats = torch.empty(1, 50257), torch.empty(2, dtype=torch.int32), torch.empty(2)
    maxima = draw.summarize(values).maxima
    draw.draw(values, maxima, ints, ints, floats, floats, floats, floats)
    heirs = Heirs(0, 2, np.zeros(1, np.int32), np.zeros((2, 3), np.int32))
    words = relay.find_heirs(torch.empty(4, 6, dtype=torch.int32), np.array([[0, 6]]), [heirs])
    relay.fill_in(ints, words)
    assert names(compiled) == {"summary", "draw", "heirs", "fill"}
