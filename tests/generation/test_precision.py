import math
import statistics

import pytest
from conftest import GPT2, SMOLLM

from gpt3dist import Generator
from gpt3dist.bench.workloads import prose


def perplexity(model, **settings):
    with Generator(model, device="cpu", **settings) as generator:
        ids = generator.tokenizer.encode(prose())
        scores = generator.score([ids[start : start + 256] for start in range(0, 2048, 256)])
    return math.exp(-statistics.fmean(value for score in scores for value in score.logprobs))


@pytest.mark.parametrize("model", [GPT2, SMOLLM])
def test_bf16_and_int8_keep_the_perplexity(model):
    exact = perplexity(model, dtype="float32")
    for settings in {"dtype": "bfloat16"}, {"quantize": "int8"}:
        assert 0 < abs(perplexity(model, **settings) / exact - 1) < 0.01
