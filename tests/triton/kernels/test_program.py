"""Whole models. On the CPU a bucket's second batch stands in for its graph."""

import dataclasses
from typing import get_args

import pytest
import torch
from native.small_models import TRAITS

from gpt3dist.model.config import Residual
from gpt3dist.model.layout import Shard
from gpt3dist.ops.interface import SingleRank
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.ops.triton import TritonBackend

from ..plans import make_plan
from .models import GPT, LLAMA, PAGES, build
from .twins import BF16, DEVICE, F32, assert_close, quiet

pytestmark = quiet


def beams(position, count):
    return [(position, 1, [3, 1, 4 + i]) for i in range(count)]


STEPS = [
    make_plan([(0, 30, [3, 1])], outputs=[]),
    make_plan([(30, 5, [3, 1, 4]), (0, 1, [0])]),
    make_plan(beams(35, 3), copies=[4, 5, 4, 6], seed=1),
    make_plan([(1, 1, [0])], seed=2),
    make_plan([(2, 1, [0]), *beams(36, 3)], seed=3),
    make_plan([(37, 1, [3, 1, 5])], seed=4),
    make_plan([(0, 6, [7]), (3, 1, [0])], seed=5),  # the bucket of the second step
    make_plan([(0, 17, [8, 9])], outputs=[], seed=6),  # and of the first
    make_plan([(17, 1, [8, 9])], seed=7),
]


@pytest.mark.parametrize(("config", "dtype"), [(GPT, BF16), (LLAMA, F32)])
def test_buckets_are_replayed_on_new_plans(config, dtype):
    program, memory = build(TritonBackend(dtype, None, DEVICE), Shard(config))
    twin, twin_memory = build(TorchBackend(), Shard(config))
    for plan in STEPS:
        assert_close(program.run(plan).values, twin.run(plan).values, dtype, roundings=6)
    assert sorted(bucket.rows for bucket in program.graphs) == [1, 4, 8, 32]
    assert torch.equal(memory[:, :PAGES].isnan().cpu(), twin_memory.isnan())
    assert memory[:, PAGES, :, :, 0].isfinite().all()  # the padding row went here


@pytest.mark.parametrize(
    "settings",
    [
        {"post_layernorm_residual": True},
        {"residual_multiplier": 0.3, "embedding_multiplier": 4.0, "logit_softcap": 2.0},
        *({"residual": residual} for residual in get_args(Residual)[1:]),
    ],
    ids=str,
)
@pytest.mark.parametrize(("rows", "normalization"), [(1, "layernorm"), (2, "rmsnorm")])
def test_residual_layouts_whose_norms_run_inside_a_matmul(settings, rows, normalization):
    shard = Shard(dataclasses.replace(GPT, normalization=normalization, **settings))
    program, twin = (
        build(ops, shard)[0] for ops in (TritonBackend(F32, None, DEVICE), TorchBackend())
    )
    plan = make_plan([(0, 1, [page]) for page in range(rows)])
    assert_close(program.run(plan).values, twin.run(plan).values)


@pytest.mark.parametrize("name", TRAITS)
def test_every_trait_of_the_families(name):
    shard = Shard(dataclasses.replace(TRAITS[name], vocab_size=250))
    program, twin = (
        build(ops, shard)[0] for ops in (TritonBackend(F32, None, DEVICE), TorchBackend())
    )
    for plan in (make_plan([(0, 11, [0])]), make_plan([(11, 1, [0])])):
        assert_close(program.run(plan).values, twin.run(plan).values)


SHORT = [make_plan([(position, 1, [page]) for page in range(3)]) for position in range(2)]


def test_pipeline_stages_run_eagerly():
    config, sent = dataclasses.replace(GPT, num_layers=2), []
    pipes = {"send": lambda x: sent.append(x.clone())}, {"receive": lambda x: x.copy_(sent.pop())}
    first, last = (
        build(TritonBackend(F32, None, DEVICE), Shard(config, pp=2, stage=stage), **pipe)[0]
        for stage, pipe in enumerate(pipes)
    )
    twin, _ = build(TorchBackend(), Shard(config))
    for plan in SHORT:
        assert first.run(plan) is None
        assert_close(last.run(plan).values, twin.run(plan).values)
    assert not first.graphs and not last.graphs


class SilentPeer(SingleRank):
    """Rank 1 of two, whose peer adds nothing."""

    rank, size = 1, 2

    def __init__(self, capturable):
        self.capturable = capturable

    def all_gather(self, tensor, sizes, dim):
        return torch.nn.functional.pad(tensor, (sizes[0], 0))


@pytest.mark.parametrize("capturable", [False, True])
def test_a_rank_with_no_heads_or_columns_follows_its_group(capturable):
    shard, group = Shard(GPT, tp=2, rank=1), SilentPeer(capturable)
    program, _ = build(TritonBackend(F32, None, DEVICE), shard, group)
    twin, _ = build(TorchBackend(), shard, group)
    for plan in SHORT:
        assert_close(program.run(plan).values, twin.run(plan).values)
    assert bool(program.graphs) == capturable
