"""Every instruction set against the torch twin, on awkward sizes."""

import os
import threading
from functools import partial

import numpy as np
import pytest
import torch
from native.small_models import (
    CONFIGS,
    MODES,
    TRAITS,
    error,
    logits,
    native,
    program,
    weights,
)

from gpt3dist.errors import EngineError
from gpt3dist.model.layout import Shard
from gpt3dist.ops.interface import KVShape, Norm, PlanLimits
from gpt3dist.ops.native.backend import NativeBackend
from gpt3dist.ops.native.library import instruction_sets
from gpt3dist.ops.native.shared import SharedGroup
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.ops.weight import Weight
from gpt3dist.runtime.host import memory_file

TOKENS = np.random.default_rng(0).integers(0, 64, 300)
PAGES = np.random.default_rng(1).permutation(20)


def run(program, *cuts, draft=False):
    """Logits of TOKENS, fed in pieces."""
    pieces = [np.arange(a, b) for a, b in zip((0, *cuts), cuts, strict=False)]
    plans = [Plan.build(TOKENS[p], p, 0 * p, p - p[0], PAGES, draft=draft) for p in pieces]
    return torch.cat([logits(program, plan) for plan in plans])


def on_degree(config, mode, tp):
    results = {}
    fd = memory_file()
    groups = [SharedGroup(os.dup(fd), rank, tp, False) for rank in range(tp)]
    os.close(fd)

    def work(rank):
        try:
            ranked = native(
                config, mode, threads=1, shard=Shard(config, tp, rank), group=groups[rank]
            )
            results[rank] = run(ranked, 40, 41, 44)
        except BaseException:
            groups[rank].abort()
            raise

    threads = [threading.Thread(target=work, args=(rank,)) for rank in range(tp)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results[0]


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("mode", MODES)
def test_matches_the_twin_and_ignores_chunking_and_threads(name, mode):
    dtype, quantize, allowed = MODES[mode]
    expected = run(program(CONFIGS[name], TorchBackend(dtype, quantize)), 300)
    for isa in instruction_sets():
        whole = run(native(CONFIGS[name], mode, isa), 300)
        assert error(whole, expected) < allowed, isa
        cuts = (1, 2, 5, 9, 14, 16, 17, 23, 30, 47, 160, 161, 298, 299, 300)
        assert torch.equal(run(native(CONFIGS[name], mode, isa, threads=3), *cuts), whole), isa


@pytest.mark.parametrize("name", ["gpt", "odd", "llama", "wide"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tp", [2, 5])
def test_every_degree_gives_the_same_bits(name, mode, tp):
    assert torch.equal(on_degree(CONFIGS[name], mode, tp), run(native(CONFIGS[name], mode), 44))


@pytest.mark.parametrize("name", TRAITS)
@pytest.mark.parametrize("mode", ["fp32", "bf16", "int8"])
def test_each_trait_matches_the_twin_with_the_same_bits_at_any_degree(name, mode):
    config, (dtype, quantize, allowed) = TRAITS[name], MODES[mode]
    expected = run(program(config, TorchBackend(dtype, quantize)), 44)
    for isa in instruction_sets():
        assert error(run(native(config, mode, isa), 1, 18, 44), expected) < allowed, isa
    model = native(config, mode)
    whole = run(model, 44)
    for tp in (3, 5):
        assert torch.equal(on_degree(config, mode, tp), whole), tp
    rows = np.arange(44)
    some = logits(model, Plan.build(TOKENS[rows], rows, 0 * rows, [7, 43], PAGES))
    assert torch.equal(some, whole[[7, 43]])
    model.build_draft()
    assert 0.01 < error(run(model, 1, 44, draft=True), whole) < 0.4


@pytest.mark.parametrize("name", TRAITS)
@pytest.mark.parametrize("mode", ["fp32", "int8"])
def test_each_trait_gives_the_same_bits_in_two_pipeline_stages(name, mode):
    config, sent = TRAITS[name], []
    first = native(config, mode, shard=Shard(config, pp=2), send=lambda x: sent.append(x.copy()))
    last = native(
        config, mode, shard=Shard(config, pp=2, stage=1), receive=lambda x: np.copyto(x, sent.pop())
    )
    rows = np.arange(20)
    plan = Plan.build(TOKENS[rows], rows, 0 * rows, rows, PAGES)
    first.run(plan)
    assert torch.equal(logits(last, plan), run(native(config, mode), 20))


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("mode", ["fp32", "bf16", "fp16"])
def test_forks_that_share_pages_equal_lone_sequences(isa, mode):
    model = native(CONFIGS["llama"], mode, isa)
    alone = run(model, 70)
    # Rows 0 and 1 fork at position 69 and copy their last page; row 2 branches off at 32.
    tables = [*PAGES[:5], *PAGES[:4], 40, *PAGES[:2], 41]
    plan = Plan.build(
        TOKENS[[69, 69, 32]], [69, 69, 32], [0, 5, 10], [0, 1, 2], tables, [PAGES[4], 40]
    )
    assert torch.equal(logits(model, plan), alone[[69, 69, 32]])


@pytest.mark.parametrize("name", ["gpt", "windowed"])
@pytest.mark.parametrize("seed", range(4))
def test_a_row_may_read_pages_that_a_distant_sequence_fills_in_the_same_step(name, seed):
    alone, rng = run(native(CONFIGS[name], "fp32"), 64), np.random.default_rng(seed)
    model = native(CONFIGS[name], "fp32", threads=3)
    positions, tables, pages = [], [], []
    # The last sequence fills pages 0 and 1, which the first reads; the others share nothing.
    lone = [(0, rng.integers(1, 17), [10 + i]) for i in range(rng.integers(1, 9))]
    for start, end, table in [(32, rng.integers(33, 49), [0, 1, 2]), *lone, (0, 32, [0, 1])]:
        positions += range(start, end)
        tables += [len(pages)] * (end - start)
        pages += table
    plan = Plan.build(TOKENS[positions], positions, tables, range(len(positions)), pages)
    assert torch.equal(logits(model, plan), alone[positions])


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize(("seed", "outlier"), [(0, 1), (1, 1e4), (2, 1e6), (3, 1e-6)])
def test_fp32_stays_accurate_when_weights_and_activations_differ_in_size(isa, seed, outlier):
    """One channel of each norm is `outlier` times larger, and its weights as much smaller."""
    config, generator = CONFIGS["wide"], torch.Generator().manual_seed(seed)
    tensors = weights(config)
    expected = run(program(config, TorchBackend(), tensors=tensors), 20)

    def powers(count, most):
        return 2.0 ** torch.randint(-most, most + 1, (count,), generator=generator)

    # None of these changes the function, but for the size of each logit.
    gain, sizes = powers(1, 30) * powers(config.hidden_size, 2), powers(config.vocab_size, 30)
    sizes[0] = 0
    gain[7] *= outlier
    for name, tensor in tensors.items():
        if name.startswith("layers.") and name.endswith("norm.weight"):
            tensor[7] *= outlier
        elif name.startswith("layers.") and tensor.shape[1:] == (config.hidden_size,):
            tensor[:, 7] /= outlier
    tensors["final_norm.weight"] *= gain
    tensors["head.weight"] *= sizes[:, None] / gain
    found = run(native(config, "fp32", isa, tensors=tensors), 20)
    assert error(found[:, 1:] / sizes[1:], expected[:, 1:]) < MODES["fp32"][2]
    assert not found[:, 0].any()


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("mode", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("name", ["gpt", "odd", "llama"])
def test_the_draft_is_close_and_leaves_the_real_pass_alone(isa, mode, name):
    model = native(CONFIGS[name], mode, isa)
    real = run(model, 1, 30)
    model.build_draft()
    assert 0.03 < error(run(model, 1, 30, draft=True), real) < 0.3
    assert torch.equal(run(model, 30), real)


@pytest.mark.parametrize("isa", instruction_sets())
def test_stored_int8_weights_keep_their_levels_and_scales(isa):
    config, tensors = CONFIGS["llama"], weights(CONFIGS["llama"])
    for name in [name for name, t in tensors.items() if "embed" not in name and t.dim() == 2]:
        scale = tensors[name].abs().amax(1) / 128
        levels = (tensors[name] / scale[:, None]).round().clamp(-128, 127).to(torch.int8)
        tensors[name] = Weight("int8", levels, scale[:, None])
    expected = run(program(config, TorchBackend(), tensors=tensors), 20)
    for mode in ("fp32", "int8"):
        found = run(native(config, mode, isa, tensors=tensors), 20)
        assert error(found, expected) < MODES[mode][2]


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("mode", MODES)
def test_a_nan_weight_reaches_the_logits(isa, mode):
    tensors = weights(CONFIGS["gpt"])
    tensors["layers.0.mlp.up.weight"][3, 5] = torch.nan
    assert run(native(CONFIGS["gpt"], mode, isa, tensors=tensors), 3).isnan().any(1).all()


@pytest.mark.parametrize(
    "plan",
    [
        Plan.build([1], [320], [0], [0], range(21)),
        Plan.build([1], [16], [0], [0], [0]),
        Plan.build([1], [0], [0], [1], [0]),
        Plan.build([1], [0], [0], [0], [999]),
        Plan.build([1], [0], [0], [0], [0], [0, -1]),
        Plan(Plan.build([1], [0], [0], [0], [0]).data[:-1]),
    ],
)
def test_a_plan_out_of_bounds_is_refused(plan):
    with pytest.raises(EngineError, match="out of bounds"):
        native(CONFIGS["odd"], "fp32").run(plan)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("producer", ["embedding", "norm", "total", "linear"])
def test_a_value_gives_each_of_several_readers_what_it_gives_a_lone_one(mode, producer):
    ops, rng = NativeBackend(*MODES[mode][:2]), np.random.default_rng(0)

    def random():
        return Weight("float", rng.normal(size=(64, 64)).astype(np.float32))

    table, first = ops.table(random(), head=False), ops.matrix([random()])
    norm = Norm(ops.vector(np.ones(64)), None, 1e-5, True)
    # The first two read one format, and the row-parallel one another.
    matrices = [ops.matrix([random()], chunk=chunk) for chunk in (0, 0, 32)]
    readers = [partial(ops.partial_linear, matrix=matrix) for matrix in matrices]
    readers.append(lambda x: ops.add_norm(x, None, x, None)[1])

    def read(readers):
        results = []

        def forward(batch):
            x = ops.embedding(batch, table, 0)
            if producer == "linear":
                x = ops.linear(x, first, None, "gelu")
            elif producer != "embedding":
                x = ops.add_norm(x, None, None, norm)[producer == "total"]
            for y in [reader(x) for reader in readers]:
                ops.send(y, lambda rows: results.append(rows.copy()))

        compiled = ops.compile(forward, ops.kv_memory(KVShape(1, 1, 16), 1), PlanLimits(5, 5, 5))
        results.clear()  # of the head's calibration
        compiled.run(Plan.build(TOKENS[:5], range(5), [0] * 5, [], [0]))
        return results

    alone = [read([reader])[0] for reader in readers]
    assert all(rows.any() for rows in alone)
    np.testing.assert_array_equal(read(readers), alone)
    np.testing.assert_array_equal(read(readers[::-1]), alone[::-1])
