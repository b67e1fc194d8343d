"""The caller's torch settings must not reach the engine."""

import pytest
import torch
from checkpoint.samples import saved, tiny

from gpt3dist import Generator

IDS = [3, 1, 4, 1, 5] * 220  # longer than the part of the RoPE table that is filled at load


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tiny("llama", max_position_embeddings=2048), tmp_path_factory.mktemp("llama"))


def logprobs(model, backend):
    with Generator(model, device="cpu", backend=backend, threads=1) as generator:
        return generator.score(IDS)[0].logprobs


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_made_in_inference_mode(llama, backend):
    with torch.inference_mode():
        found = logprobs(llama, backend)
    assert found == logprobs(llama, backend)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64])
def test_another_default_dtype(llama, backend, default):
    torch.set_default_dtype(default)
    try:
        found = logprobs(llama, backend)
    finally:
        torch.set_default_dtype(torch.float32)
    assert found == logprobs(llama, backend)
