"""Two layers of published models, whose widths choose the tiles that users' steps get."""

import dataclasses

import numpy as np
import pytest
import torch

from gpt3dist.checkpoint import open_checkpoint
from gpt3dist.model.experts_config import ExpertsConfig
from gpt3dist.model.layout import Shard
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.ops.reference.selection import TorchLogits
from gpt3dist.ops.selection import NEUTRAL_RECORD, SamplingMetadata
from gpt3dist.ops.triton import TritonBackend

from ..triton.kernels.models import build
from ..triton.kernels.twins import BF16, DEVICE, F16, F32, INTERPRETED, assert_close
from ..triton.plans import make_plan

pytestmark = pytest.mark.skipif(INTERPRETED, reason="too large for the interpreter")
PROMPT = 700
PAGES = list(range(44))


def plans():
    """A prompt, one sequence, and then batches and beams; each bucket is replayed at least once."""
    for seed in range(2):
        yield make_plan([(0, PROMPT, PAGES)], seed=seed)
    for position in range(PROMPT - 3, PROMPT):
        yield make_plan([(position, 1, PAGES)], seed=position)
    for width in (3, 16, 32, 64, 200):
        for position in range(3):
            yield make_plan([(position, 1, [50 + i]) for i in range(width)], seed=position)
        forks = [page for i in range(width) for page in (43, 50 + i)]
        for seed in range(3):
            beams = [(PROMPT, 1, [*PAGES[:-1], 50 + i]) for i in range(width)]
            yield make_plan(beams, forks, seed=seed)


@pytest.mark.parametrize(
    ("preset", "dtype", "quantize"),
    [
        ("llama-8b", BF16, None),
        ("llama-1b", BF16, "int8"),
        ("qwen3-1.7b", BF16, None),
        ("gpt3-2.7b", F16, None),
        ("gpt3-125m", F32, None),
        ("gpt3-125m with experts", F32, None),  # in 16 bits, rounding would change some choices
    ],
)
def test_logits_agree_with_the_torch_back_end_in_fp32(preset, dtype, quantize):
    config = open_checkpoint(f"random:{preset.split()[0]}").config
    if "experts" in preset:
        experts = ExpertsConfig(count=32, top_k=4, ffn_hidden_size=512)
        config = dataclasses.replace(config, experts=experts)
    shard = Shard(dataclasses.replace(config, num_layers=2, vocab_size=5001, max_positions=1024))
    program, _ = build(TritonBackend(dtype, quantize, DEVICE), shard, pages=256)
    twin, _ = build(TorchBackend(F32, quantize, DEVICE), shard, pages=256)
    for plan in plans():
        actual, expected = program.run(plan).values, twin.run(plan).values.cpu()
        # int8 levels flip where a bf16 key differs from the twin's fp32 one.
        assert_close(actual, expected, dtype, roundings=12 if quantize else 4)


@pytest.mark.parametrize("spread", [0.5, 4.0], ids=["flat", "peaked"])
def test_selection_over_a_large_vocabulary(spread):
    from ..triton.kernels.test_selection import assert_same, on_gpu

    values = torch.randn(256, 151936, generator=torch.Generator().manual_seed(0)) * spread
    ours, twin = on_gpu(values), TorchLogits(values.to(DEVICE))
    records = np.full(256, NEUTRAL_RECORD)
    records["row"], records["key"], records["score"] = range(256), range(256), -np.arange(256) / 64
    sizes, counts = np.array([256], np.int32), np.array([512], np.int32)
    found, expected = (
        logits.best(SamplingMetadata(records), sizes, counts) for logits in (ours, twin)
    )
    assert_same([found.scores], [expected.scores])  # neighbours within rounding may change places
    assert_same([found.logprobs], [twin.logprobs(found.parents, found.tokens)])
    assert len(set(zip(found.parents, found.tokens, strict=True))) == 512
    records["temperature"], records["top_p"], records["top_k"][::2] = 0.8, 0.6, 50
    assert_same(ours.sample(SamplingMetadata(records)), twin.sample(SamplingMetadata(records)))
