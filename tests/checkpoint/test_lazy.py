"""Lazy tensors, presets and the finding of models."""

import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from checkpoint.samples import DATA, IDS, logits, saved, whole

from gpt3dist.checkpoint import lazy, open_checkpoint, resolve
from gpt3dist.errors import CheckpointError
from gpt3dist.ops.weight import to_numpy


@pytest.mark.parametrize("model", ["random:tiny", DATA / "gpt_torch", DATA / "llama_torch_dist"])
def test_any_slice_is_that_part_of_the_whole(model):
    draw, again = random.Random(0), open_checkpoint(model)
    for name, tensor in open_checkpoint(model).tensors.items():
        everything = whole(again.tensors[name])
        for _ in range(6):
            index = tuple(slice(*sorted(draw.choices(range(n + 1), k=2))) for n in tensor.shape)
            assert torch.equal(whole(tensor[index]), everything[index])
        assert tensor[slice(0, 0),].shape == everything[:0].shape


def test_conv1d_is_a_view_and_writing_to_it_leaves_the_file_alone(gpt2, tmp_path):
    key = open_checkpoint(saved(gpt2, tmp_path)).tensors["layers.0.attention.key.weight"]
    view = key[8:16, :]
    assert view.strides == (4, 4 * 96)
    view.fill(0)
    assert torch.equal(whole(key)[8:16], gpt2.transformer.h[0].attn.c_attn.weight.T[40:48])


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        "gpt3-125m": 0.125,
        "gpt3-350m": 0.355,
        "gpt3-760m": 0.76,
        "gpt3-1.3b": 1.31,
        "gpt3-2.7b": 2.65,
        "gpt3-6.7b": 6.66,
        "gpt3-13b": 12.85,
        "gpt3-175b": 174.6,
        "llama-1b": 1.236,
        "llama-8b": 8.03,
        "llama-70b": 70.55,
        "qwen3-1.7b": 1.72,
    }.items(),
)
def test_presets_have_the_published_sizes(name, billions):
    tensors = open_checkpoint(f"random:{name}").tensors
    count = sum(math.prod(tensor.shape) for tensor in tensors.values())
    assert count / 1e9 == pytest.approx(billions, rel=0.01)
    last_rows = tensors["word_embeddings.weight"][-64:, :]
    assert len(whole(last_rows).float().unique(dim=0)) == 64


def test_the_tiny_preset_heeds_its_context():
    checkpoint = open_checkpoint("random:tiny")
    choices = {int(logits(checkpoint, [*IDS[n : n + 4], 65])[-1].argmax()) for n in range(8)}
    assert len(choices) > 2


def test_a_cached_name_needs_neither_torch_nor_the_hub_client():
    folder = resolve("openai-community/gpt2")
    code = (
        "import sys; from gpt3dist.checkpoint import resolve;"
        "print(resolve('openai-community/gpt2'),"
        "{'torch', 'huggingface_hub.hf_api'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{folder} set()\n"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("random:gpt4", "no preset .* gpt3-175b"),
        ("gpt3-125m", "random:gpt3-125m"),
        ("./nowhere", "does not exist"),
        ("", "empty"),
        (DATA.parent / "bench", "not a checkpoint.* holds .*test_bench"),
        (DATA / "gpt_torch" / "vocab.json", "is a file"),
    ],
)
def test_mistakes_are_explained(model, message):
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_cast_that_is_large_enough_for_threads_rounds_as_torch_does(dtype):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1500, 1501, generator=generator) * torch.logspace(-9, 6, 1501)
    for view in (values, values.T[7:]):
        ours = lazy.whole(lazy.cast(lazy.from_torch(view), np.dtype(dtype)))
        assert ours.tobytes() == to_numpy(view.to(getattr(torch, dtype))).tobytes()
