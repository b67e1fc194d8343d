import dataclasses

import pytest
import torch

from gpt3dist.ops.interface import Attention, KVShape, Limits, Rotation
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.ops.triton import TritonBackend

from ..plans import make_plan
from .twins import BF16, DEVICE, F16, F32, assert_close, moved, quiet, random_norm

pytestmark = quiet
PAGES = 16


def rotation(pairs, interleaved):
    angles = torch.rand(200, pairs, generator=torch.Generator().manual_seed(1)) * 6
    return Rotation(torch.stack([angles.cos(), angles.sin()], 1), interleaved)


def compare(spec, dtype, plan, programs, spread=1.0):
    """Runs one step on KV memory that holds NaN wherever no token has been written."""
    shape = KVShape(2, spec.kv_heads, spec.head_size)
    ours, twin = TritonBackend(dtype, None, DEVICE), TorchBackend(dtype)
    ours.programs = programs
    expected_memory = twin.kv_memory(shape, PAGES).fill_(torch.nan)
    source = {int(destination): int(page) for page, destination in plan.copies}
    for table in set(plan.tables):
        for position in range(plan.positions[plan.tables == table][0]):
            page = plan.pages[table + position // 16]
            expected_memory[1, source.get(page, page), :, :, position % 16].normal_(0, spread)
    memory = ours.kv_memory(shape, PAGES)
    memory[:, :PAGES] = expected_memory
    width = (len(spec.kv_of_head) + 2 * spec.kv_heads) * spec.head_size
    qkv = (torch.randn(plan.rows, width) * spread).to(dtype)
    fields = {name: moved(getattr(spec, name)) for name in ("rotation", "query_norm", "key_norm")}
    results = []
    for ops, kv, x, layer in (
        (ours, memory, moved(qkv), dataclasses.replace(spec, **fields)),
        (twin, expected_memory, qkv, spec),
    ):

        def forward(batch, ops=ops, x=x, layer=layer):
            return ops.attention(batch, x, layer, False)

        results.append(ops.compile(forward, kv, Limits(256, 8, 200)).run(plan).values)
    assert_close(*results, dtype, roundings=4)
    memory = memory[:, :PAGES].cpu()
    assert torch.equal(memory.isnan(), expected_memory.isnan())
    assert_close(memory.nan_to_num(), expected_memory.nan_to_num(), dtype)


# Three beams, two of them just forked; a prompt's second chunk; a lone row; two rows at once.
MIXED = make_plan(
    [
        *((37, 1, [9, 2, own]) for own in (5, 6, 7)),
        (13, 6, [1, 0]),
        (0, 1, [3]),
        (15, 2, [8, 4]),
    ],
    copies=[5, 6, 5, 7],
)


@pytest.mark.parametrize(
    ("dtype", "programs", "spec"),
    [
        (F32, 4, Attention(1, 20, (0, 1, 1, 1), 0.3, rotation=rotation(6, False))),
        (BF16, 1, Attention(1, 80, (0, 1), 0.1, window=9)),
        (F16, 1, Attention(1, 8, (0,) * 5, 0.4, window=3, rotation=rotation(4, True))),
    ],
)
def test_mixed_step(dtype, programs, spec):
    compare(spec, dtype, MIXED, programs)


@pytest.mark.parametrize("rms", [False, True])
def test_normed_heads(rms):
    norms = {"query_norm": random_norm(300, rms), "key_norm": random_norm(300, rms)}
    spec = Attention(1, 300, (0, 1, 2), 0.02, rotation=rotation(50, rms), **norms)
    compare(spec, F32, make_plan([(20, 1, [3, 1])]), programs=1)


@pytest.mark.parametrize("window", [0, 70])
def test_a_long_context_is_split(window):
    spec = Attention(1, 16, (0, 0), 0.5, window=window)
    compare(spec, F32, make_plan([(150, 1, list(range(12, 2, -1)))]), programs=7)


def test_a_prompt_of_several_tiles_read_by_a_later_sequence():
    plan = make_plan([(0, 67, [4, 3, 2, 1, 0]), (48, 1, [4, 3, 2, 7])])
    compare(Attention(1, 16, (0, 0), 0.25), F16, plan, programs=1)


def test_fp16_scores_do_not_overflow():
    plan = make_plan([(20, 1, [0, 1]), (0, 5, [2])])
    compare(Attention(1, 64, (0,), 1e-5), F16, plan, programs=2, spread=300)


def test_a_rank_without_heads():
    compare(Attention(1, 16, (), 0.25), F32, MIXED, programs=4)
