import dataclasses
from functools import partial

import pytest
import torch

from gpt3dist.ops.interface import Alibi, Attention, KVShape, PlanLimits, Rotation
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.ops.reference.transfer import upload
from gpt3dist.ops.triton import TritonBackend
from gpt3dist.ops.triton.batch import DeviceBatch, lay_out
from gpt3dist.ops.triton.kv import copy_pages

from ..plans import make_plan
from .twins import BF16, DEVICE, F16, F32, assert_close, moved, quiet, random_norm

pytestmark = quiet
PAGES = 48


def rotation(pairs, interleaved):
    angles = torch.rand(800, pairs, generator=torch.Generator().manual_seed(1)) * 6
    return Rotation(torch.stack([angles.cos(), angles.sin()], 1), interleaved)


def compare(spec, dtype, plan, multiprocessors, spread=1.0):
    """Runs one step on KV memory that holds NaN wherever no token has been written."""
    shape = KVShape(2, spec.kv_heads, spec.head_size)
    ours, twin = TritonBackend(dtype, None, DEVICE), TorchBackend(dtype)
    ours.gpu = dataclasses.replace(ours.gpu, multiprocessors=multiprocessors)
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
    fields = {
        name: moved(getattr(spec, name))
        for name in ("rotation", "query_norm", "key_norm", "alibi", "sinks")
    }
    step, bucket = lay_out(plan)
    batch = DeviceBatch(upload(step, memory.device), bucket, memory)
    copy_pages(memory, batch.step.copies)
    actual = ours.attention(batch, moved(qkv), dataclasses.replace(spec, **fields), False)
    forward = partial(twin.attention, qkv=qkv, spec=spec, outputs_only=False)
    expected = twin.compile(forward, expected_memory, PlanLimits(256, 8, 800)).run(plan).values
    assert_close(actual, expected, dtype, roundings=4)
    assert not ours.gpu.counters.any()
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
    ("dtype", "multiprocessors", "spec"),
    [
        (F32, 4, Attention(1, 20, (0, 1, 1, 1), 0.3, rotation=rotation(6, False))),
        (BF16, 1, Attention(1, 80, (0, 1), 0.1, window=9)),
        (F16, 1, Attention(1, 8, (0,) * 5, 0.4, window=3, rotation=rotation(4, True))),
    ],
)
def test_mixed_step(dtype, multiprocessors, spec):
    compare(spec, dtype, MIXED, multiprocessors)


@pytest.mark.parametrize("rms", [False, True])
def test_normed_heads(rms):
    norms = {"query_norm": random_norm(300, rms), "key_norm": random_norm(300, rms)}
    spec = Attention(1, 300, (0, 1, 2), 0.02, rotation=rotation(50, rms), **norms)
    compare(spec, F32, make_plan([(20, 1, [3, 1])]), multiprocessors=1)


@pytest.mark.parametrize("window", [0, 70])
def test_a_long_context_is_split(window):
    spec = Attention(1, 16, (0, 0), 0.5, window=window, rotation=rotation(8, False))
    compare(spec, F32, make_plan([(150, 1, list(range(12, 2, -1)))]), multiprocessors=7)


@pytest.mark.parametrize(
    "plan", [MIXED, make_plan([(300, 1, list(range(19))), (0, 1, [20])])], ids=["mixed", "decode"]
)
@pytest.mark.parametrize(
    "traits",
    [
        {"softcap": 1.5, "sinks": torch.tensor([2.0, -1.0, 5.0]), "window": 200},
        {"alibi": Alibi(torch.tensor([0.3, 0.01, 0.001]))},
        {"alibi": Alibi(torch.tensor([0.3, 0.01, 0.001]).bfloat16().float(), 0.25, bfloat16=True)},
    ],
    ids=["softcap-sinks", "alibi", "alibi-bf16"],
)
def test_adjusted_scores(plan, traits):
    compare(Attention(1, 16, (0, 0, 1), 0.3, **traits), F32, plan, multiprocessors=4)


def test_a_row_that_fills_a_page_is_read_by_another_row():
    plan = make_plan([(15, 1, [1]), (16, 1, [1, 2])])
    compare(Attention(1, 16, (0,), 0.25), F32, plan, multiprocessors=1)


@pytest.mark.parametrize(
    "sequences",
    [
        [(600, 1, list(range(38))), (0, 1, [40]), (70, 1, list(range(41, 46)))],
        [(150, 70, list(range(14)))],
        [(16 * 20 + 3, 1, [*range(20), 20 + beam]) for beam in range(5)],
    ],
    ids=["decode", "prefill", "beams"],
)
def test_half_precision_at_head_size_128_over_several_blocks_of_keys(sequences):
    norms = {"query_norm": random_norm(128, True), "key_norm": random_norm(128, True)}
    spec = Attention(1, 128, (0, 0, 0, 0), 0.04, rotation=rotation(64, False), **norms)
    compare(spec, BF16, make_plan(sequences), multiprocessors=8)


def test_a_prompt_of_several_tiles_read_by_a_later_sequence():
    plan = make_plan([(0, 67, [4, 3, 2, 1, 0]), (48, 1, [4, 3, 2, 7])])
    compare(Attention(1, 16, (0, 0), 0.25), F16, plan, multiprocessors=1)


def test_fp16_scores_do_not_overflow():
    plan = make_plan([(20, 1, [0, 1]), (0, 5, [2])])
    compare(Attention(1, 64, (0,), 1e-5), F16, plan, multiprocessors=2, spread=300)


def test_a_rank_without_heads():
    compare(Attention(1, 16, (), 0.25), F32, MIXED, multiprocessors=4)
