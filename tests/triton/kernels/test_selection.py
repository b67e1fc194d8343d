import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from generation.support import survivor_words

from gpt3dist.ops.reference import selection as twin
from gpt3dist.ops.selection import (
    LOGIT_BIAS,
    NEUTRAL_RECORD,
    NONE_LEFT,
    NOT_FINITE,
    SamplingMetadata,
    Survivors,
)
from gpt3dist.ops.triton.placeholders import fill_in
from gpt3dist.ops.triton.sample import noise
from gpt3dist.ops.triton.selection import TritonLogits
from gpt3dist.ops.triton.summary import summarize
from gpt3dist.ops.triton.top_k import largest

from .twins import DEVICE, moved, quiet

pytestmark = quiet


def on_gpu(values, resolved=None):
    """With rows further apart than the vocabulary, as a padded head leaves them."""
    spaced = moved(torch.nn.functional.pad(values, (0, 3), value=torch.nan))[:, :-3]
    return TritonLogits(summarize(spaced), len(values), [] if resolved is None else resolved)


def pair(values):
    return on_gpu(values), twin.TorchLogits(values)


def make_metadata(rng, count, rows, vocabulary, processed, **choices):
    records = np.full(count, NEUTRAL_RECORD)
    records["key"] = rng.integers(0, 2**64, count, np.uint64)
    records["row"] = rng.integers(0, rows, count)
    for field, values in choices.items():
        records[field] = rng.permutation(np.resize(values, count))
    if not processed:
        return SamplingMetadata(records)
    records["penalty"] = rng.choice([0.7, 1.6], count)
    records["mask"] = rng.integers(-2, 2, count).clip(-1)
    for field in ("seen", "banned", "allowed"):
        starts = rng.integers(0, 200, count)
        records[field] = np.stack([starts, starts + rng.choice([0, 0, 90], count)], 1)
    masks = rng.integers(-(2**31), 2**31, (2, -(-vocabulary // 32)), np.int32)
    biases = np.array([(n, 7 * n % vocabulary, 4 - n % 7) for n in range(0, count, 2)], LOGIT_BIAS)
    return SamplingMetadata(records, rng.integers(0, vocabulary, 300, np.int32), masks, biases)


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)


@triton.jit
def noise_kernel(key, out):
    ids = tl.arange(0, 4096)
    tl.store(out + ids, noise(tl.load(key), tl.load(key + 1), ids))


def test_noise_is_the_twins():
    key, out = 0xF123456789ABCDEF, torch.empty(4096, device=DEVICE)
    noise_kernel[(1,)](moved(torch.from_numpy(np.array([key], np.uint64).view(np.int32))), out)
    expected = twin.noise(key, torch.arange(4096))
    torch.testing.assert_close(out.cpu().double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("vocabulary", "processed"), [(4500, False), (131, True)])
def test_draws(vocabulary, processed):
    values = (torch.randn(3, vocabulary) * 8).round() / 4 - 3  # full of ties
    metadata = make_metadata(
        *(np.random.default_rng(0), 24, 3, vocabulary, processed),
        temperature=[0, 1e-38, 0.7, 1, 1, 2.5],
        top_k=[0, 0, 1, 7, 60, 10**6],
        top_p=[1, 0.91, 0.43, 1e-9],
        min_p=[0, 0, 0.1],
    )
    ours, theirs = pair(values)
    assert_same(ours.sample(metadata), theirs.sample(metadata))
    assert torch.equal(ours.values.cpu(), values)


@pytest.mark.parametrize("processed", [False, True])
@pytest.mark.parametrize("vocabulary", [5, 1100])
@pytest.mark.parametrize("tied", [False, True])
def test_best(vocabulary, processed, tied):
    values = torch.randn(6, vocabulary) * 3
    sizes, counts = np.array([3, 1, 3, 5], np.int32), np.array([6, 2, 1, 40], np.int32)
    scores = [-1.0] if tied else [-1, -0.4, -2.3]
    metadata = make_metadata(
        np.random.default_rng(1), 12, 1 if tied else 6, vocabulary, processed, score=scores
    )
    ours, theirs = pair(values.round() if tied else values)
    assert_same(ours.best(metadata, sizes, counts), theirs.best(metadata, sizes, counts))


@pytest.mark.parametrize(("length", "count"), [(5, 9), (700, 1), (8195, 40), (8195, 3000)])
def test_the_largest_keys(length, count):
    keys = torch.stack([torch.randperm(length) * step + 1 for step in (1, 2**49)])
    found = largest(moved(keys), count).cpu().sort(descending=True).values
    assert torch.equal(found, keys.topk(min(count, length)).values)


@pytest.mark.parametrize("vocabulary", [3, 700])
def test_survivors_fill_the_placeholders_after_the_samples(vocabulary):
    rng, values, resolved = np.random.default_rng(3), torch.randn(6, vocabulary), []
    sizes, counts = np.array([3, 1, 3, 5], np.int32), np.array([6, 2, 4, 600], np.int32)
    metadata = make_metadata(rng, 12, 6, vocabulary, False, score=[-1, -0.4, -2.3])
    likely = values.argmax(1).int().numpy()
    survivors = [
        Survivors(
            group, slots, likely[:ends], rng.integers(1, 99, (sizes[group], columns), np.int32)
        )
        for group, slots, ends, columns in [(3, 300, 2, 3), (0, 3, 0, 1), (1, 1, 1, 0)]
    ]
    logits = on_gpu(values, resolved)
    tokens, _ = logits.queue_sample(metadata)()
    found = logits.queue_best(metadata, sizes, counts, survivors)()
    expected = [*tokens, *survivor_words(found, counts, survivors)]
    plan = moved(torch.tensor([5, *range(-1, -1 - len(expected), -1), 0], dtype=torch.int32))
    fill_in(plan, len(plan), torch.cat(resolved))
    assert plan.tolist() == [5, *expected, 0]


def test_rows_that_are_not_finite_or_wholly_banned():
    values = torch.randn(5, 200)
    values[0, 150], values[1, 0], values[2, 199] = torch.nan, torch.inf, -torch.inf
    metadata = make_metadata(
        np.random.default_rng(2), 5, 5, 200, False, temperature=[1], top_p=[0.5]
    )
    metadata = metadata._replace(ids=np.arange(200, dtype=np.int32))
    metadata.records["row"], metadata.records["banned"][3] = range(5), (0, 200)
    ours, theirs = pair(values)
    sampled = ours.sample(metadata)
    assert sampled[0][:4].tolist() == [NOT_FINITE] * 3 + [NONE_LEFT]
    assert_same(sampled, theirs.sample(metadata))
    for sizes in ([1, 1, 1, 1, 1], [2, 3]):
        groups = np.array(sizes, np.int32), np.full(len(sizes), 3, np.int32)
        assert_same(ours.best(metadata, *groups), theirs.best(metadata, *groups))
    rows, tokens = np.array([4, 0, 2, 4], np.int32), np.array([0, 3, 3, 199], np.int32)
    assert_same([ours.logprobs(rows, tokens)], [theirs.logprobs(rows, tokens)])
