"""Beams, streams, speculation and pipeline stages on a mixture of experts."""

import pytest
from checkpoint.samples import saved, tiny
from generation.support import content, make_drafts_pay, on_cpu

PROMPTS = [[7, 8, 9] * 5, [3, 1, 4, 1, 5]]
KINDS = [{"temperature": 0}, {"seed": 1, "n": 3}, {"beam_width": 4, "n": 2}]
OPTIONS = {"max_new_tokens": 12, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = tiny("mixtral", num_hidden_layers=2, max_position_embeddings=512)
    return saved(model, tmp_path_factory.mktemp("mixtral"))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_stages_and_batches_change_no_bit(folder, quantize):
    with (
        on_cpu(folder, quantize=quantize, speculate=False) as one,
        on_cpu(folder, quantize=quantize, tp=2, pp=2, threads=1) as four,
    ):
        for kind in KINDS:
            alone = [c for prompt in PROMPTS for c in one.generate([prompt], **kind, **OPTIONS)]
            assert content(four.generate(PROMPTS, **kind, **OPTIONS)) == content(alone)


def test_a_speculating_stream_gives_the_plain_tokens(folder, monkeypatch):
    make_drafts_pay(monkeypatch)
    # The bias makes the text repeat, so that the n-gram lookup pays.
    options = OPTIONS | {"max_new_tokens": 100, "temperature": 0, "logit_bias": {7: 8}}
    with on_cpu(folder) as speculating, on_cpu(folder, speculate=False) as plain:
        chunks = list(speculating.stream_generate(PROMPTS[0], **options))
        [expected] = plain.generate(PROMPTS[:1], **options)
        assert [x for chunk in chunks for x in chunk.logprobs] == expected.logprobs
        assert speculating.stats().accepted_guesses > 0
