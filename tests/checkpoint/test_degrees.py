"""Checkpoints that megatron-core saved at tp 2, run by the engine at other degrees."""

import json

import pytest
import torch
from checkpoint.samples import DATA, WRITTEN_BY_MEGATRON_CORE

from gpt3dist import Generator


@pytest.mark.parametrize("tp", [1, 2, 3, 8])
@pytest.mark.parametrize("name", WRITTEN_BY_MEGATRON_CORE)
def test_any_degree_gives_the_logits_of_megatron_core(name, tp):
    expected = json.loads((DATA / name / "expected.json").read_text())
    size, prompt = expected["vocab_size"], expected["input_ids"]
    with Generator(DATA / name, tp=tp, device="cpu") as generator:
        scores = generator.score([[*prompt, token] for token in range(size)])
        [greedy] = generator.generate(
            expected["prompt"], temperature=0, max_new_tokens=16, ignore_eos=True
        )
    found = torch.tensor([score.logprobs[-1] for score in scores])
    wanted = torch.tensor(expected["last_logits"][:size]).log_softmax(0)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    assert list(greedy.tokens) == expected["greedy"]
