"""Steps of published models compile for real GPUs, with the arguments that real launches have."""

import dataclasses
import re
import subprocess
import tempfile
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from gpt3dist.checkpoint import open_checkpoint
from gpt3dist.model.experts_config import ExpertsConfig
from gpt3dist.model.layout import Shard, canonical_tensors
from gpt3dist.model.transformer import Transformer
from gpt3dist.ops.interface import Norm, PlanLimits, SingleRank
from gpt3dist.ops.lora import LoraShape, LowRank
from gpt3dist.ops.selection import NEUTRAL_RECORD, SamplingMetadata, Survivors
from gpt3dist.ops.triton import TritonBackend, backend, selection
from gpt3dist.ops.triton.placeholders import fill_in
from gpt3dist.ops.weight import Weight

from .kernels.test_packed import stored
from .plans import make_plan

SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # a program's; sm_86 and sm_89 have the least
CHOSEN_SPILL = 8  # bytes that ptxas spills to stay at 72 registers, although it could have more
ONE_ROW = make_plan([(40, 1, [1, 2, 3])])
BATCH = make_plan([(3, 1, [page]) for page in range(16)])
BEAMS_AND_A_PROMPT = make_plan(
    [(40, 1, [1, 2, 3]), (40, 1, [1, 2, 4]), (0, 200, range(5, 18))], copies=[3, 4]
)


@pytest.fixture(params=SHARED_MEMORY, ids="sm_{}".format)
def compiled(request, monkeypatch):
    """Turns each launch into a compilation for one architecture, and lists the results."""
    kernels, run, describe = [], triton.JITFunction.run, backend.describe

    def compile_only(kernel, *args, warmup, **options):
        kernels.append(run(kernel, *args, warmup=True, **options))

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    traits = {"shared_memory": SHARED_MEMORY[request.param], "overlap": request.param >= 90}
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(backend, "INTERPRETED", True)
    monkeypatch.setattr(
        backend,
        "describe",
        lambda d: dataclasses.replace(describe(d), multiprocessors=132, **traits),
    )
    monkeypatch.setattr(selection, "download", lambda tensor: None)
    yield kernels
    for kernel in set(kernels):
        ptx = kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[request.param], kernel.name
        assert f".target sm_{request.param}" in ptx and not re.search(r"mma\S*tf32", ptx)
        # A kernel that starts early and does not wait would read inputs that are not there yet.
        assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in ptx), kernel.name


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def tiles_in_flight(kernel):
    """The fewest buffers of any 16-bit operand that the kernel's loops load ahead."""
    return min(
        map(int, re.findall(r"local_alloc .*memdesc<(\d+)x\d+x\d+xb?f16", kernel.asm["ttgir"]))
    )


def program(preset, dtype, quantize=None, layers=1, **settings):
    config = open_checkpoint(f"random:{preset}").config
    shard = Shard(dataclasses.replace(config, num_layers=layers, max_positions=256, **settings))
    shapes = {name: spec.shape for name, spec in canonical_tensors(shard.config).items()}
    tensors = {
        name: torch.empty(shape, device="meta" if shape[1:] else "cpu")
        for name, shape in shapes.items()
    }
    ops = TritonBackend(dtype, quantize, "meta")
    model = Transformer.load(shard, tensors, ops, SingleRank())
    return ops.compile(model.step, ops.kv_memory(shard.kv_shape, 32), PlanLimits(256, 32, 256))


def names(kernels):
    return Counter(kernel.name.removesuffix("_kernel") for kernel in kernels)


def test_a_layer_of_llama_8b(compiled):
    programs = [program("llama-8b", torch.bfloat16, layers=layers) for layers in (1, 2)]

    def launches(plan):
        counts = []
        for each in programs:
            start = len(compiled)
            each.run(plan)
            counts.append(names(compiled[start:]))
        return counts[1] - counts[0]

    assert launches(ONE_ROW) == {"matvec": 4, "decode_attention": 1}
    assert launches(BATCH) == {"matmul": 4, "decode_attention": 1}
    assert launches(BEAMS_AND_A_PROMPT)["prefill_attention"] == 2
    for kernel in set(compiled):
        assert not spilled_bytes(kernel), kernel.name
        if "attention" in kernel.name or "matmul" in kernel.name:
            assert "mma" in kernel.asm["ptx"] and tiles_in_flight(kernel) >= 2, kernel.name
        if "matmul" in kernel.name:  # split-K's partial sums move 16 bytes at a time
            assert not re.search(r"ld\.global\.cg\.b32", kernel.asm["ptx"])


@pytest.mark.parametrize(
    ("preset", "dtype", "quantize"),
    [("gpt3-2.7b", torch.float16, "int8"), ("gpt3-125m", torch.float32, None)],
)
def test_other_precisions(compiled, preset, dtype, quantize):
    each = program(preset, dtype, quantize)
    for plan in (ONE_ROW, BEAMS_AND_A_PROMPT):
        each.run(plan)
    assert {"matvec", "matmul", "decode_attention", "prefill_attention"} <= set(names(compiled))
    assert max(map(spilled_bytes, set(compiled))) <= (0 if quantize else CHOSEN_SPILL)
    assert any(".s8.s8" in kernel.asm["ptx"] for kernel in compiled) == bool(quantize)


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "fp8"])
def test_packed_weights(compiled, name):
    ops = TritonBackend(torch.bfloat16, name, "cpu")
    matrix = ops.matrix([stored(name, 64, 4096)])
    for rows in (1, 16):
        ops.linear(torch.empty(rows, 4096, dtype=torch.bfloat16), matrix, None, "swiglu")
    ops.embedding(SimpleNamespace(tokens=torch.empty(1, dtype=torch.int32)), matrix, 0)
    assert names(compiled) == {"packed_matvec": 1, "matmul": 1, "dequantize": 1}
    assert not any(map(spilled_bytes, compiled))


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "q4_k"), (torch.float32, None)])
def test_other_weights_around_a_split_norm(compiled, dtype, name):
    ops, x = TritonBackend(dtype, name, "cpu"), torch.empty(16, 4096)
    down, up = (
        ops.matrix([stored(name, outputs, 4096) if name else Weight("float", x[[0] * outputs])])
        for outputs in (4096, 64)
    )
    update = ops.row_parallel(x, down, SingleRank())
    ops.linear(ops.add_norm(update, None, x, Norm(x[0], None, 1e-5, True))[0], up, None, "swiglu")
    assert names(compiled) == {"matmul": 2}
    assert not any(map(spilled_bytes, compiled))


def test_experts_and_adjusted_scores(compiled):
    routing = {"count": 32, "top_k": 8, "scoring": "sigmoid", "groups": 4, "top_groups": 2}
    experts = ExpertsConfig(**routing, ffn_hidden_size=768, choice_bias=True)
    traits = {"attention_sinks": True, "attention_softcap": 50.0, "residual_multiplier": 0.2}
    traits |= {"rope": None, "alibi": True, "activation": "clamped_swiglu", "mlp_bias": True}
    each = program("llama-1b", torch.bfloat16, experts=experts, **traits)
    for plan in (ONE_ROW, BEAMS_AND_A_PROMPT):
        each.run(plan)
    assert names(compiled)["route"] == 2
    assert max(map(spilled_bytes, set(compiled))) <= CHOSEN_SPILL


def test_adapters(compiled):
    dtype = torch.bfloat16
    ops = TritonBackend(dtype, None, "meta")
    for rows in (32, 600):
        plan = make_plan([(0, rows, range(40))])
        plan.data = np.concatenate([plan.data, np.arange(rows, dtype=np.int32) % 8])
        for widths, inputs in [((4096, 1024, 1024), 4096), ((14336,) * 2, 4096), ((4096,), 14336)]:
            gated = len(widths) == 2
            bank = ops.lora_bank(LoraShape(widths, inputs, gated))
            bank.set(7, [LowRank(torch.empty(16, inputs), torch.empty(n, 16)) for n in widths])
            ops.tile_adapters(plan, rows, 1)
            x, weight = (
                torch.empty(n, inputs, dtype=dtype, device="meta") for n in (rows, sum(widths))
            )
            ops.lora_linear(x, weight, None, "swiglu" if gated else None, bank, False)
    assert names(compiled)["shrink"] == names(compiled)["expand"] == 6
    ours = {kernel for kernel in compiled if kernel.name.startswith(("shrink", "expand"))}
    assert not [kernel.name for kernel in ours if spilled_bytes(kernel)]


def test_selection(compiled):
    logits = program("llama-8b", torch.bfloat16).run(BATCH)
    compiled.clear()
    records = np.full(16, NEUTRAL_RECORD)
    records["temperature"] = 1
    logits.queue_sample(SamplingMetadata(records))
    assert names(compiled) == {"first_round": 1, "sample": 1}
    survivors = Survivors(0, 16, np.zeros(1, np.int32), np.zeros((16, 3), np.int32))
    logits.queue_best(SamplingMetadata(records), np.array([16]), np.array([32]), [survivors])
    assert len(compiled) == 2 + 7
    words = torch.empty(8, dtype=torch.int32)
    fill_in(words, 8, words)
    assert not [kernel.name for kernel in set(compiled) if spilled_bytes(kernel)]
