"""Every instruction set against the torch twin, on awkward sizes."""

import os
import threading

import numpy as np
import pytest
import torch

from gpt3dist.errors import EngineError
from gpt3dist.model.config import GPT3Config
from gpt3dist.model.gpt3 import GPT3Model
from gpt3dist.model.inference import InferenceParams
from gpt3dist.model.layout import Shard, canonical_tensors
from gpt3dist.model.rope import RopeConfig
from gpt3dist.ops.interface import Limits
from gpt3dist.ops.native.backend import NativeBackend
from gpt3dist.ops.native.library import Engine, instruction_sets
from gpt3dist.ops.native.shared import SharedGroup
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.parallel.group import SingleRank

LLAMA = {"normalization": "rmsnorm", "activation": "swiglu", "tied_head": False}
NO_BIAS = {"qkv_bias": False, "dense_bias": False, "mlp_bias": False}


def config(vocab, hidden, ffn, heads, kv_heads, head_size, **more):
    return GPT3Config(
        vocab_size=vocab, hidden_size=hidden, ffn_hidden_size=ffn, num_layers=2,
        num_attention_heads=heads, num_kv_heads=kv_heads, head_size=head_size,
        max_positions=320, **more,
    )  # fmt: skip


CONFIGS = {
    "gpt": config(203, 200, 1300, 3, 3, 64),
    "odd": config(65, 37, 71, 5, 5, 7, activation="gelu", post_layernorm_residual=True),
    "llama": config(130, 96, 650, 6, 2, 80, rope=RopeConfig(dims=80), **LLAMA, **NO_BIAS),
    "windowed": config(
        64, 48, 100, 4, 1, 24, rope=RopeConfig(dims=12, interleaved=True), qk_norm=True,
        sliding_windows=(21, 0), scale_by_inverse_layer=True, **LLAMA,
    ),
    "relu": config(70, 16, 33, 1, 1, 128, activation="squared_relu", qk_norm=True),
}  # fmt: skip
# Precision, and the error allowed relative to the logits' size: a few roundings of the format.
MODES = {
    "fp32": (torch.float32, None, 1e-5),
    "fp16": (torch.float16, None, 4e-3),
    "bf16": (torch.bfloat16, None, 3e-2),
    "int8": (torch.float32, "int8", 6e-2),  # the twin rounds without rotating first
}
TOKENS = np.random.default_rng(0).integers(0, 64, 300)
PAGES = np.random.default_rng(1).permutation(20)


def weights(config):
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for index, (name, (_, shape)) in enumerate(canonical_tensors(config).items()):
        values = torch.randn(shape, generator=generator) * (shape[-1] ** -0.5 if shape[1:] else 0.1)
        values += name.endswith("norm.weight")
        tensors[name] = values.t().contiguous().t() if index % 3 == 0 else values  # as Conv1D is
    return tensors


def program(config, ops, shard=None, group=None, tensors=None):
    shard = shard or Shard(config)
    model = GPT3Model(shard, tensors or weights(config), ops, group or SingleRank())
    memory = InferenceParams(shard, ops, 64).kv_memory
    return ops.compile(model.step, memory, Limits(320, 320, 320))


def native(config, mode, isa=None, threads=2, **more):
    return program(config, NativeBackend(*MODES[mode][:2], Engine(threads, False, isa)), **more)


def logits(program, plan):
    result = program.run(plan)
    return result.values if hasattr(result, "values") else result.slot.tensor(plan).clone()


def run(program, *cuts, draft=False):
    """Logits of TOKENS, fed in pieces."""
    pieces = [np.arange(a, b) for a, b in zip((0, *cuts), cuts, strict=False)]
    plans = [Plan.build(TOKENS[p], p, 0 * p, p - p[0], PAGES, draft=draft) for p in pieces]
    return torch.cat([logits(program, plan) for plan in plans])


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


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


@pytest.mark.parametrize("name", ["gpt", "odd", "llama"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("tp", [2, 5])
def test_every_degree_gives_the_same_bits(name, mode, tp):
    config, results = CONFIGS[name], {}
    fd = os.memfd_create("test")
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
    assert torch.equal(results[0], run(native(config, mode), 44))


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


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("mode", ["fp32", "bf16"])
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
        tensors[name] = (tensors[name] / scale[:, None]).round().clamp(-128, 127).to(torch.int8)
        tensors[f"{name}_scale"] = scale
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
