"""Loading, saving and the fine-tuning example."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from model.twins import oracle, tokens
from parallel.thread_ranks import on_ranks
from runtime.launching import output_of
from torch.testing import assert_close

from gpt3dist.errors import CheckpointError
from gpt3dist.pretrained import GPT3Model

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3"])
def test_transformers_loads_what_three_ranks_trained(name, tmp_path):
    oracle(name).save_pretrained(tmp_path / "base")
    ids = tokens()
    before = oracle(name)(ids).logits

    def train(group):
        model = GPT3Model.from_pretrained(tmp_path / "base", tp_group=group, device="cpu")
        logits, loss, _ = model(ids, labels=tokens(seed=1))
        assert_close(logits, before, **CLOSE)
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.save_pretrained(tmp_path / "tuned")
        assert (tmp_path / "tuned" / "config.json").exists()
        return model(ids).logits

    after = on_ranks(3, train)[0]
    assert (after - before).abs().max() > 0.1
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert_close(saved(ids).logits, after, **CLOSE)


def test_a_failed_save_raises_on_every_rank_and_loses_nothing(tmp_path):
    (tmp_path / "notes").write_text("mine")

    def save(group):
        model = GPT3Model.from_pretrained("random:tiny", tp_group=group, device="cpu")
        with pytest.raises(CheckpointError, match="not written" if group.rank else "exists"):
            model.save_pretrained(tmp_path)

    on_ranks(2, save)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("notes", "mine")]


def test_a_saved_model_keeps_its_type_tokenizer_and_end_token(tmp_path):
    model = GPT3Model.from_pretrained("random:tiny", dtype=torch.bfloat16, hidden_dropout=0.25)
    assert model.config.hidden_dropout == 0.25
    model.save_pretrained(tmp_path / "out")
    again = GPT3Model.from_pretrained(tmp_path / "out", dtype="auto")
    assert again.output_layer.weight.dtype == torch.bfloat16
    assert torch.equal(again.output_layer.weight, model.output_layer.weight)
    assert again.tokenizer.encode("tide é") == model.tokenizer.encode("tide é")
    assert again.source.eos_ids == model.source.eos_ids != ()


@pytest.mark.parametrize(
    ("options", "message"), [({"tp": 2}, "torchrun"), ({"dtype": "int8"}, "dtype")]
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        GPT3Model.from_pretrained("random:tiny", **options)


def test_the_example_learns_its_answers_on_two_ranks(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "finetune.py"
    options = ["--model=random:tiny", "--steps=30", "--lr=0.005", "--no-jit"]
    output = output_of(2, example, tmp_path / "tuned", *options)
    assert len(re.findall(r"step \d+: loss", output)) == 30
    assert output.count("heads?\nA: Every rank does.\n") == 1
    assert output.count("added?\nA: Once, after the sum.\n") == 1
