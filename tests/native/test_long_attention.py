"""Contexts of several KV splits, whose results are joined within a task or across threads."""

import dataclasses

import numpy as np
import pytest
import torch
from native.small_models import CONFIGS, MODES, error, logits, native, program

from gpt3dist.ops.native.library import instruction_sets
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.reference import TorchBackend

LENGTH = 3100
TOKENS = np.random.default_rng(0).integers(0, 64, LENGTH)
PAGES = np.random.default_rng(1).permutation(-(-LENGTH // 16))
SPARE = len(PAGES)


def model(*windows):
    return dataclasses.replace(CONFIGS["windowed"], max_positions=LENGTH, sliding_windows=windows)


def run(program, *cuts):
    pieces = [np.arange(a, b) for a, b in zip((0, *cuts), cuts, strict=False)]
    plans = [Plan.build(TOKENS[p], p, 0 * p, p - p[0], PAGES) for p in pieces]
    return torch.cat([logits(program, plan) for plan in plans])


@pytest.mark.parametrize("windows", [(), (21, 1500), (1024, 1)])
@pytest.mark.parametrize("mode", ["fp32", "bf16", "fp16"])
def test_it_matches_the_twin_and_ignores_chunking_and_threads(mode, windows):
    config, (dtype, _, allowed) = model(*windows), MODES[mode]
    expected = run(program(config, TorchBackend(dtype, None), rows=LENGTH), LENGTH)
    cuts = (1020, 1023, 1024, 1025, 1030, 1050, 2040, 2060, 2520, 2530, 3071, 3072, 3073, LENGTH)
    for isa in instruction_sets():
        whole = run(native(config, mode, isa, threads=1, rows=LENGTH), LENGTH)
        assert error(whole[1024:], expected[1024:]) < allowed, isa
        for threads in 1, 3:
            found = run(native(config, mode, isa, threads=threads, rows=LENGTH), *cuts)
            assert torch.equal(found, whole), (isa, threads)


@pytest.mark.parametrize("rounded", [False, True])
def test_capped_scores_alibi_and_sinks_span_the_splits(rounded):
    traits = {"alibi": True, "alibi_scale": 0.02, "attention_softcap": 2.0, "attention_sinks": True}
    config = dataclasses.replace(model(1500, 0), alibi_bfloat16=rounded, **traits)
    expected = run(program(config, TorchBackend(), rows=LENGTH), 2100)
    whole = run(native(config, "fp32", threads=1, rows=LENGTH), 2100)
    assert error(whole[1024:], expected[1024:]) < MODES["fp32"][2]
    pieces = run(native(config, "fp32", threads=3, rows=LENGTH), 1023, 1025, 2098, 2099, 2100)
    assert torch.equal(pieces, whole)


@pytest.mark.parametrize("windows", [(), (700, 30)])
@pytest.mark.parametrize("threads", [1, 2, 9])
def test_forks_that_end_in_different_stretches_equal_lone_sequences(windows, threads):
    forked = native(model(*windows), "bf16", threads=threads, rows=LENGTH)
    alone, rng = run(forked, LENGTH), np.random.default_rng(threads)
    for _ in range(8):
        positions = rng.choice([5, 1023, 1024, 2047, 2048, *rng.integers(0, LENGTH, 9)], 6)
        tables, pages, copies = [], [], []
        for row, position in enumerate(positions):
            tables.append(len(pages))
            pages += [*PAGES[: position // 16], SPARE + row]
            copies += [PAGES[position // 16], SPARE + row]
        plan = Plan.build(TOKENS[positions], positions, tables, range(6), pages, copies)
        assert torch.equal(logits(forked, plan), alone[positions])
