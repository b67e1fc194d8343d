"""Stored quantized formats and int4 rounding, on the native and torch back ends."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.linalg
import torch
from native.small_models import (
    CONFIGS,
    LLAMA,
    NO_BIAS,
    TRAITS,
    config,
    error,
    logits,
    program,
    weights,
)

from gpt3dist.model.experts_config import ExpertsConfig
from gpt3dist.model.layout import Shard, load_weights
from gpt3dist.model.rope import RopeConfig
from gpt3dist.ops.capabilities import CAPABILITIES
from gpt3dist.ops.gguf_blocks import BLOCK_TYPES
from gpt3dist.ops.int4 import quantize_w4a16
from gpt3dist.ops.interface import KVShape, PlanLimits
from gpt3dist.ops.native.backend import NativeBackend
from gpt3dist.ops.native.library import ThreadPool, instruction_sets
from gpt3dist.ops.native.shared import SharedGroup
from gpt3dist.ops.numerics import same_bits
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.ops.weight import FLOAT8, Weight
from gpt3dist.runtime.host import memory_file
from gpt3dist.runtime.placement import resolve_defaults
from gpt3dist.runtime.settings import Settings

TOKENS = np.random.default_rng(0).integers(0, 64, 70)
# Heads of 80 and 64 inputs, and KV parts of 80 rows, cut blocks, groups and panels.
DENSE = config(130, 256, 1280, 16, 1, 80, **LLAMA)
TIED = config(130, 256, 768, 4, 2, 64, **LLAMA | {"tied_head": True}, **NO_BIAS)
EXPERTS = config(
    64, 256, 256, 4, 1, 64, **LLAMA,
    experts=ExpertsConfig(count=3, top_k=3, ffn_hidden_size=512, shared_ffn_hidden_size=256),
)  # fmt: skip
KEPT = [*BLOCK_TYPES, "gptq", "awq", "by_row", "ordered", "mxfp4", "int8_groups"]


def random_blocks(name, rows, inputs, rng):
    block = BLOCK_TYPES[name]
    data = rng.integers(0, 256, (rows, inputs // block.inputs, block.size), np.uint8)
    if name == "gguf_mxfp4":
        data[..., 0] = rng.integers(120, 123, data.shape[:2])
        return data.reshape(rows, -1)
    size = 2.0 ** (2 - block.bits) / inputs**0.5 / (40 if name.endswith("k") else 1)
    scales = rng.uniform(0.5, 1, (*data.shape[:2], 1)) * size
    if block.zero is None:  # K types subtract their offset
        scales = scales * [1, (2**block.bits - 1) / (2 if name.endswith("k") else -2)]
    else:
        scales *= rng.choice([-1, 1], scales.shape)
    fields, at = scales.astype(np.float16).view(np.uint8), 208 * (name == "q6_k")
    data[..., at : at + fields.shape[2]] = fields
    return data.reshape(rows, -1)


def random_weight(name, shape, rng):
    """Random bits of a format, scaled so that a matmul roughly keeps its input's size."""
    rows, inputs = shape
    if name in BLOCK_TYPES:
        return Weight(name, random_blocks(name, rows, inputs, rng))
    if name == "float":
        return Weight(name, (rng.normal(size=shape) / inputs**0.5).astype(np.float32))
    size = {"by_row": 0, "mxfp4": 32, "awq": 64}.get(name, 128)
    groups = rows, -(-inputs // size) if size else 1
    scales = rng.uniform(0.5, 1, groups) / inputs**0.5
    if name == "mxfp4":
        codes = rng.integers(0, 256, (rows, inputs // 2), np.uint8)
        return Weight(name, codes, rng.integers(120, 123, groups, np.uint8), None, size)
    if name == "fp8":
        values = (rng.normal(size=shape) * 2).astype(FLOAT8)
        return Weight(name, values, (scales / 2).astype(np.float32), None, size)
    if name == "int8_groups":
        values, zeros = (
            rng.integers(-128, 128, shape, np.int8),
            rng.integers(-9, 9, groups, np.int8),
        )
        return Weight("int8", values, (scales / 64).astype(np.float16), zeros, size)
    words = rng.integers(0, 2**32, (rows, inputs // 8), np.uint32)
    scales, zeros = (scales / 4).astype(np.float16), rng.integers(6, 10, groups, np.uint8)
    if name == "by_row":
        return Weight("w4a16", words, scales.astype("bfloat16"))
    if name == "awq":
        return Weight("w4a16", words, scales, zeros, size)
    # The parts of a fused matrix share an order, as they share an input.
    order = np.random.default_rng(inputs).permutation(inputs) // size if name == "ordered" else None
    return Weight("w4a16", *map(np.asfortranarray, (words, scales, zeros)), size, order)


def stored_model(model, formats):
    """Its matrices take the `formats` in turn."""
    rng, names, tensors = np.random.default_rng(0), itertools.cycle(formats), weights(model)
    for key, values in tensors.items():
        if values.ndim == 2 and values.shape[0] >= 64 and "position" not in key:
            tensors[key] = random_weight(next(names), tuple(values.shape), rng)
    return tensors


def run(compiled, *cuts):
    pieces = [np.arange(a, b) for a, b in zip((0, *cuts), cuts, strict=False)]
    plans = [Plan.build(TOKENS[p], p, 0 * p, p - p[0], range(5)) for p in pieces]
    return torch.cat([logits(compiled, plan) for plan in plans])


def native(model, tensors, quantize, isa=None, threads=1, **more):
    ops = NativeBackend("float32", quantize, ThreadPool(threads, False, isa))
    return program(model, ops, tensors=tensors, rows=80, **more)


def on_degree(model, tensors, quantize, tp):
    fd = memory_file()
    groups = [SharedGroup(os.dup(fd), rank, tp, False) for rank in range(tp)]
    os.close(fd)

    def work(rank):
        try:
            shard = Shard(model, tp, rank)
            return run(native(model, tensors, quantize, shard=shard, group=groups[rank]), 68, 70)
        except BaseException:
            groups[rank].abort()
            raise

    with ThreadPoolExecutor(tp) as pool:
        return next(iter(list(pool.map(work, range(tp)))))


def check_same_bits(model, tensors, quantize):
    whole = run(native(model, tensors, quantize), 70)
    assert torch.equal(run(native(model, tensors, quantize, threads=5), 1, 3, 9, 16, 70), whole)
    assert torch.equal(on_degree(model, tensors, quantize, 3), whole)
    return whole


def evaluated(ops, operator, tokens):
    """The rows that `operator(batch)` gives on the native back end."""
    results, zeros = [], np.zeros(len(tokens), int)

    def forward(batch):
        ops.send(operator(batch), lambda y: results.append(y.copy()))

    limits = PlanLimits(len(tokens), len(tokens), 16)
    ops.packer.lossy = False  # there is no model to calibrate on
    compiled = ops.compile(forward, ops.kv_memory(KVShape(1, 1, 16), 1), limits)
    compiled.run(Plan.build(tokens, zeros, zeros, [], [0]))
    return results[-1]


def multiplied(ops, matrix, x):
    """x @ matrix.T, by the native matmul."""

    def multiply(batch):
        rows = ops.receive(batch, x.shape[1], lambda into: np.copyto(into, x))
        return ops.linear(rows, matrix, None, None)

    return evaluated(ops, multiply, np.zeros(len(x), int))


@pytest.mark.parametrize("name", [*KEPT, "float"])
def test_a_row_has_the_same_bits_whether_its_weights_are_decoded_in_registers_or_expanded(name):
    rng = np.random.default_rng(0)
    weight, x = random_weight(name, (75, 1280), rng), rng.normal(size=(31, 1280)).astype("float32")
    for isa in instruction_sets():
        ops = NativeBackend(
            "float32", "int4" if name == "float" else weight.format, ThreadPool(1, False, isa)
        )
        matrix = ops.matrix([weight])
        whole = multiplied(ops, matrix, x)
        for rows in (1, 2, 3, 4, 5, 6, 7, 12, 17):
            assert np.array_equal(multiplied(ops, matrix, x[:rows]), whole[:rows]), (isa, rows)


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_rounded_weights_give_the_same_sums_on_instruction_sets_that_round_alike(bits):
    """Two-valued weights and inputs, after the Hadamard transform, give the largest sums."""
    rng, hadamard = np.random.default_rng(0), np.kron(np.eye(3), scipy.linalg.hadamard(64)) / 8
    weight, x = rng.normal(size=(40, 208)), rng.normal(size=(7, 208))
    weight[0, :192], x[:2, :192] = (
        np.where(np.arange(192) % 32, 1, -1) @ hadamard,
        [[1], [-1]] * hadamard.sum(0),
    )
    weight[0, 192:] = x[:2, 192:] = 0
    found = {}
    for isa in instruction_sets():
        ops = NativeBackend("float32", "int4", ThreadPool(1, False, isa))
        table = ops.table(Weight("float", weight.astype("float32"), table_bits=bits), head=True)
        found[isa] = multiplied(ops, table, x.astype("float32"))
        assert error(torch.tensor(found[isa]), torch.tensor(x @ weight.T)) < 2.0 ** (1 - bits), isa
    for first, second in itertools.combinations(found, 2):
        assert not same_bits(first, second) or np.array_equal(found[first], found[second])


@pytest.mark.parametrize("name", [*KEPT, "q4_k+q6_k+q5_0", "q8_0+gptq"])
def test_every_stored_level_is_kept(name):
    """Rows of the identity are quantized without loss, so the product is the matrix itself."""
    rng, identity = np.random.default_rng(0), np.eye(768, dtype=np.float32)
    whole = [random_weight(each, (75, 768), rng) for each in name.split("+")]
    cuts = [(slice(0, 768), 0), (slice(192, 704), 64), (slice(80, 320), 80)]
    for columns, chunk in cuts[: 1 if name == "ordered" else 3]:
        parts = [part[2:, columns] for part in whole]
        expected = np.vstack([part.dequantize()[2:, columns] for part in whole]).T
        x, allowed = identity[columns, columns], 1e-3 * np.abs(expected).max()  # fp16 scales
        for isa in instruction_sets():
            ops = NativeBackend("float32", "q4_0", ThreadPool(1, False, isa))
            found = multiplied(ops, ops.matrix(parts, chunk=chunk), x)
            assert np.abs(found - expected).max() < allowed, (isa, chunk)
        found = TorchBackend("float32", "q4_0").matrix(parts, chunk=chunk)(torch.tensor(x))
        assert np.abs(found.numpy() - expected).max() < allowed


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q6_k", "q8_0", "gguf_mxfp4"])
def test_the_largest_sums_fit_and_instruction_sets_that_round_alike_agree(name):
    rng = np.random.default_rng(0)
    weight = random_weight(name, (40, 256), rng)
    blocks = weight.values[:3].reshape(3, -1, BLOCK_TYPES[name].size)
    codes = slice(0, 192) if name == "q6_k" else slice(4 if name == "q4_1" else 2, None)
    blocks[..., codes] = np.array([0, 0xFF, 0x80], np.uint8)[:, None, None]
    x = np.vstack([np.ones(256), -np.ones(256), rng.choice([-1, 1], (7, 256))]).astype(np.float32)
    found = {}
    for isa in instruction_sets():
        ops = NativeBackend("float32", name, ThreadPool(1, False, isa))
        found[isa] = multiplied(ops, ops.matrix([weight]), x)
        np.testing.assert_allclose(found[isa], x @ weight.dequantize().T, rtol=1e-3, atol=5e-3)
    for first, second in itertools.combinations(found, 2):
        assert not same_bits(first, second) or np.array_equal(found[first], found[second])


@pytest.mark.parametrize("name", KEPT)
def test_an_embedding_is_looked_up_from_its_codes(name):
    rng, ids = np.random.default_rng(0), np.array([0, 69, 17, 70])  # another rank holds the last
    weight = random_weight(name, (70, 512), rng)
    expected = np.vstack([weight.dequantize()[ids[:3]], np.zeros(512)])
    allowed = 1e-3 * np.abs(expected).max()
    found = (
        TorchBackend("float32", weight.format).table(weight, head=False).look_up(torch.tensor(ids))
    )
    assert np.abs(found.numpy() - expected).max() < allowed
    for isa in instruction_sets():
        ops = NativeBackend("float32", weight.format, ThreadPool(1, False, isa))
        embed = partial(ops.embedding, table=ops.table(weight, head=False), first=0)
        assert np.abs(evaluated(ops, embed, ids) - expected).max() < allowed, isa


@pytest.mark.parametrize("name", [*KEPT, "fp8"])
def test_the_packing_kernel_dequantizes_any_slice(name):
    weight = random_weight(name, (37, 512), np.random.default_rng(0))
    expected, x = weight.dequantize()[1:, 259:500].T, np.eye(241, dtype=np.float32)
    for isa in instruction_sets():
        ops = NativeBackend("float32", None, ThreadPool(1, False, isa))
        found = multiplied(ops, ops.matrix([weight[1:, 259:500]]), x)
        np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=isa)


@pytest.mark.parametrize(
    ("model", "formats"),
    [
        (DENSE, ["q4_k", "q6_k", "q5_0", "q4_0", "q8_0"]),
        (DENSE, ["ordered"]),
        (TIED, ["q6_k", "q4_1", "q5_k"]),
        (TIED, ["fp8"]),
        (TIED, ["ordered"]),
        (TIED, ["awq", "float", "gguf_mxfp4"]),
        (EXPERTS, ["q4_k", "q6_k"]),
        (EXPERTS, ["mxfp4"]),
        (EXPERTS, ["ordered"]),
        (EXPERTS, ["gptq"] * 14 + ["float"] * 3),
    ],
)
def test_a_stored_model_matches_its_floats_with_the_same_bits_everywhere(model, formats):
    tensors = stored_model(model, formats)
    stored = tensors["word_embeddings.weight"].format
    expected = run(program(model, TorchBackend(), tensors=tensors), 70)
    assert (
        error(run(program(model, TorchBackend("float32", "q4_0"), tensors=tensors), 70), expected)
        < 0.03
    )
    assert error(check_same_bits(model, tensors, stored), expected) < 0.06


@pytest.mark.parametrize("model", [*CONFIGS.values(), TRAITS["post_norm"], EXPERTS])
def test_int4_is_close_with_the_same_bits_everywhere(model):
    tensors = weights(model)
    expected = run(program(model, TorchBackend()), 70)
    rounded = error(run(program(model, TorchBackend("float32", "int4")), 70), expected)
    assert 0.02 < rounded < 0.35
    assert error(check_same_bits(model, tensors, "int4"), expected) < 0.35


@pytest.mark.parametrize("isa", instruction_sets())
def test_int4_rounds_as_finely_as_its_bits_allow_on_every_instruction_set(isa):
    floats = np.random.default_rng(0).normal(size=(100, 1072)).astype(np.float32)
    ops = NativeBackend("float32", "int4", ThreadPool(1, False, isa))
    # Mean squared errors for unit variance; llama.cpp's Q4_K has 0.0051 with 4.5 bits.
    for bits, allowed in ((4, 0.0059), (5, 0.0017), (6, 0.00055)):
        table = ops.table(Weight("float", floats, table_bits=bits), head=True)
        found = multiplied(ops, table, np.eye(1072, dtype=np.float32)).T
        assert np.mean((found - floats) ** 2) < allowed


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("inputs", [37, 64, 1100])  # short blocks, a long one, two groups
def test_a_massive_activation_leaves_the_rest_of_its_int8_row_precise(isa, inputs):
    rng, ops = (
        np.random.default_rng(inputs),
        NativeBackend("float32", "int8", ThreadPool(2, False, isa)),
    )
    weight = random_weight("float", (75, inputs), rng)
    matrix, rest = ops.matrix([weight]), rng.normal(size=(inputs, inputs)).astype("float32")
    np.fill_diagonal(rest, 0)
    massive = np.diag(rng.choice([-1e3, 1e3], inputs)).astype("float32")  # each input in turn
    alone, both = multiplied(ops, matrix, massive), multiplied(ops, matrix, massive + rest)
    for found, x in (alone, massive), (both - alone, rest):
        expected = x @ weight.values.T
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert errors.max() < 0.02


@pytest.mark.parametrize("model", [DENSE, EXPERTS])
def test_int8_rows_with_and_without_a_massive_activation_keep_their_bits_everywhere(model):
    tensors = weights(model)
    tensors["word_embeddings.weight"][::3, 70] = 30
    expected = run(program(model, TorchBackend(), tensors=tensors), 70)
    assert error(check_same_bits(model, tensors, "int8"), expected) < 0.04


def test_calibration_spares_inputs_that_are_large():
    tensors = weights(TIED)
    for key, values in tensors.items():
        if key.endswith("norm.weight") and key.startswith("layers"):
            values[::32] *= 30
        elif key.endswith(
            ("query.weight", "key.weight", "value.weight", "gate.weight", "up.weight")
        ):
            values[:, ::32] /= 30
    expected = run(program(TIED, TorchBackend(), tensors=tensors), 70)
    plain = run(program(TIED, TorchBackend("float32", "int4"), tensors=tensors), 70)
    assert error(run(native(TIED, tensors, "int4"), 70), expected) < 0.8 * error(plain, expected)


def test_int4_gives_the_same_bits_in_two_pipeline_stages():
    sent, tensors = [], weights(TIED)
    stages = [
        {"shard": Shard(TIED, pp=2), "send": lambda x: sent.append(x.copy())},
        {"shard": Shard(TIED, pp=2, stage=1), "receive": lambda x: np.copyto(x, sent.pop())},
    ]
    first, last = (native(TIED, tensors, "int4", **stage) for stage in stages)
    rows = np.arange(20)
    plan = Plan.build(TOKENS[rows], rows, 0 * rows, rows, range(5))
    first.run(plan)
    assert torch.equal(logits(last, plan), run(native(TIED, tensors, "int4"), 20))


def test_an_8_bit_checkpoint_gets_a_draft_and_a_4_bit_one_does_not():
    model = config(130, 256, 4096, 4, 2, 64, **LLAMA)
    assert native(model, stored_model(model, ["q4_0"]), "q4_0").draft_bytes() == 0
    compiled = native(model, stored_model(model, ["q8_0"]), "q8_0")
    assert compiled.draft_bytes() > 0
    compiled.build_draft()
    rows = np.arange(20)
    drafted = logits(compiled, Plan.build(TOKENS[rows], rows, 0 * rows, rows, range(5), draft=True))
    assert 0.01 < error(drafted, run(compiled, 20)) < 0.4


@pytest.mark.parametrize("name", [*BLOCK_TYPES, "gptq", "mxfp4", "fp8"])
def test_weights_take_little_more_than_their_file_and_what_is_declared(name):
    weight = random_weight(name, (256, 2048), np.random.default_rng(0))
    fields = weight.values, weight.scales, weight.zeros
    stored = sum(field.nbytes for field in fields if field is not None)
    held = {
        "native": NativeBackend("float32", weight.format).matrix([weight], chunk=256).memory.nbytes,
        "torch": sum(
            buffer.nbytes
            for buffer in TorchBackend("float32", weight.format).matrix([weight]).buffers()
        ),
    }
    for backend, size in held.items():
        declared = CAPABILITIES[backend].weight_bytes("float32", weight.format) * 256 * 2048
        assert size < 1.3 * stored
        assert size == pytest.approx(declared, rel=0.03)


@pytest.mark.parametrize(("vocab", "allowed"), [(2048, 0.01), (64, 0.03)])
def test_activation_order_is_rounded_to_int8_if_memory_allows(vocab, allowed):
    """Float tables are much of the first model's file, so its layers have room to grow."""
    model, rng = config(vocab, 512, 2560, 4, 1, 128, **LLAMA, **NO_BIAS), np.random.default_rng(0)
    tensors = {key: values.bfloat16() for key, values in weights(model).items()}
    stored = sum(values.nbytes for key, values in tensors.items() if not key.startswith("layers"))
    for key, values in tensors.items():
        if key.startswith("layers") and values.ndim == 2:
            tensors[key] = random_weight("ordered", tuple(values.shape), rng)
            stored += values.numel() * 4.16 / 8
    ops, shard = NativeBackend("bfloat16", "w4a16"), Shard(model)
    loaded = load_weights(shard, tensors, ops)
    ops.packer.calibrate_inputs()
    held = [x.weight for x in loaded.values()]
    assert sum(getattr(x, "memory", x).nbytes for x in held) < 1.3 * stored
    down = [path for path, module in shard.modules.items() if module.kind == "row"][-1]
    [name] = shard.modules[down].parts
    x = np.eye(64, 2560, dtype=np.float32)
    found = torch.tensor(multiplied(ops, loaded[down].weight, x))
    assert error(found, torch.tensor(x @ tensors[f"{name}.weight"].dequantize().T)) < allowed


def test_int4_takes_at_most_4_6_bits_a_weight():
    model = config(2048, 1024, 4096, 8, 2, 128, rope=RopeConfig(dims=128), **LLAMA, **NO_BIAS)
    tensors = {key: torch.zeros(()).expand(x.shape) for key, x in weights(model).items()}
    loaded = load_weights(Shard(model), tensors, NativeBackend("float32", "int4"))
    held = sum(x.weight.memory.nbytes for x in loaded.values() if hasattr(x.weight, "memory"))
    declared = Shard(model).weight_bytes(CAPABILITIES["native"], "float32", "int4")
    assert 8 * held / sum(x.numel() for x in tensors.values()) <= 4.6
    assert held == pytest.approx(declared, rel=0.02)


@pytest.mark.parametrize(
    ("name", "quantize", "bits", "allowed"),
    [("q5_0", "int8", 8.1, 0.01), ("q8_0", "int4", 4.4, 0.08), ("q4_0", "int4", 4.5, 0.001)],
)
def test_quantize_resizes_stored_weights_that_have_another_size(name, quantize, bits, allowed):
    weight = random_weight(name, (64, 1024), np.random.default_rng(0))
    ops = NativeBackend("float32", quantize)
    matrix = ops.matrix([weight])
    ops.packer.calibrate_inputs()
    found = torch.tensor(multiplied(ops, matrix, np.eye(1024, dtype=np.float32)))
    assert error(found.T, torch.tensor(weight.dequantize())) < allowed
    assert 8 * matrix.memory.nbytes / (64 * 1024) == pytest.approx(bits, abs=0.45)


def test_a_stored_format_cannot_be_asked_of_a_float_model():
    with pytest.raises(ValueError, match="quantize must be"):
        resolve_defaults(Settings(quantize="q4_k"), TIED, 1)


@pytest.mark.parametrize("inputs", [256, 77])
def test_w4a16_rounding_beats_the_plain_range(inputs):
    floats = np.random.default_rng(0).normal(size=(64, inputs)).astype(np.float32)
    assert np.mean((quantize_w4a16(floats).dequantize() - floats) ** 2) < 0.008  # plain: 0.0083
