"""The ids that a model may choose, and those that end its text."""

import pytest
import torch
from checkpoint.samples import edit_json, saved, tiny, whole

from gpt3dist import Generator
from gpt3dist.checkpoint import convert, open_checkpoint
from gpt3dist.text import byte_tokenizer, load_tokenizer

TOKENS, ROWS = 257, 384
PROMPTS = ["The tide", "went out"]


def padded_gpt2(rows):
    """As in GPT-2 itself, every real logit is far below the 0 that a row of zeros gives."""
    model = tiny("gpt2", vocab_size=ROWS)
    body = model.transformer
    body.ln_f.weight.data[0], body.ln_f.bias.data[0], body.wte.weight.data[:, 0] = 0, -50, 1
    body.wte.weight.data[TOKENS:] = 0
    model.resize_token_embeddings(rows)
    return model


def results(folder, **options):
    with Generator(folder, device="cpu") as generator:
        return generator.generate(PROMPTS, max_new_tokens=6, **options)


@pytest.mark.parametrize("to", ["hf", "megatron", "modelscope"])
def test_padding_rows_are_never_chosen(to, tmp_path):
    for rows in (TOKENS, ROWS):
        byte_tokenizer().save(saved(padded_gpt2(rows), tmp_path / str(rows)))
    convert(tmp_path / str(ROWS), tmp_path / "out", to=to)
    for options in ({"temperature": 0}, {"temperature": 1.0, "seed": 3}):
        padded, plain = (results(tmp_path / name, **options) for name in ("out", str(TOKENS)))
        assert [one.tokens for one in padded] == [one.tokens for one in plain]


def test_modelscopes_zero_rows_are_dropped_and_still_fingerprinted(tmp_path):
    byte_tokenizer().save(saved(padded_gpt2(ROWS), tmp_path / "hf"))
    convert(tmp_path / "hf", folder := tmp_path / "out", to="modelscope")
    exported = open_checkpoint(folder)
    edit_json(folder / "config.json", remove=["unpadded_vocab_size"])
    trained = open_checkpoint(folder)
    assert (exported.config.vocab_size, trained.config.vocab_size) == (ROWS, TOKENS)
    assert trained.fingerprint() == exported.fingerprint()


def test_a_new_row_is_the_mean_before_rounding(tmp_path):
    model = tiny("llama", vocab_size=TOKENS).bfloat16()
    byte_tokenizer().save(saved(model, tmp_path))
    checkpoint = open_checkpoint(tmp_path, tokenizer=byte_tokenizer(TOKENS + 1))
    mean = model.lm_head.weight.double().mean(0).float()
    torch.testing.assert_close(whole(checkpoint.tensors_for("float32")["head.weight"])[-1], mean)
    assert checkpoint.config.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("tokenizer_end", "config_end", "ends"),
    [
        ("<|im_end|>", 256, (256, 257)),
        ("<|endoftext|>", 257, (256, 257)),
        ("<|endoftext|>", 2, (256,)),  # a leftover of LlamaConfig's default, and ordinary text here
    ],
)
def test_every_source_of_an_end_token_counts(llama, tokenizer_end, config_end, ends, tmp_path):
    byte_tokenizer().save(saved(llama, tmp_path))
    load_tokenizer(tmp_path, add_tokens=["<|im_end|>"]).save(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", eos_token=tokenizer_end)
    edit_json(tmp_path / "config.json", eos_token_id=config_end)
    assert open_checkpoint(tmp_path).ends_and_begin()[0] == ends
