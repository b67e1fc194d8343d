"""The whole engine beside transformers, which runs the same random weights in fp32 on the CPU."""

import pytest
import torch
import transformers

from gpt3dist import Generator
from gpt3dist.text import byte_tokenizer

from ..triton.kernels.twins import DEVICE, INTERPRETED, quiet

pytestmark = quiet
VOCABULARY = 333
LONG, NEW = (35, 2) if INTERPRETED else (300, 20)
PROMPTS = [[(7 * i + length) % 256 for i in range(length)] for length in (LONG, 1, 17)]
BATCH = PROMPTS[1:2] if INTERPRETED else PROMPTS
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 256, "eos_token_id": 256}
CONFIGS = {
    "gpt2": transformers.GPT2Config(n_embd=80, n_head=2, n_layer=2, **COMMON),
    "qwen3": transformers.Qwen3Config(
        hidden_size=64,
        intermediate_size=200,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=1024,
        use_sliding_window=True,
        sliding_window=24,
        max_window_layers=1,
        **COMMON,
    ),
}
# The largest error in a log-probability. A wrong mask or page gives errors near 1.
LIMITS = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2, "int8": 0.3}


@pytest.fixture(scope="module", params=CONFIGS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[request.param]).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(float(gain), 0.12, generator=generator)
    model.save_pretrained(folder)
    byte_tokenizer(VOCABULARY).save(folder)
    return str(folder), model


def engine(folder, precision="float32", **arguments):
    dtype, quantize = ("float32", "int8") if precision == "int8" else (precision, None)
    arguments = {"backend": "triton", "kv_memory": "64MiB"} | arguments
    return Generator(folder, device=DEVICE, dtype=dtype, quantize=quantize, **arguments)


@torch.no_grad()
def logprobs(model, tokens):
    ids = torch.tensor([tokens])
    return model(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])[:, 0].tolist()


def assert_agrees(generator, model, limit):
    """Sampled tokens are rescored, so one early difference cannot excuse the rest."""
    (scored,) = generator.score(PROMPTS[:1])
    assert scored.logprobs == pytest.approx(logprobs(model, PROMPTS[0]), abs=limit)
    options = {"temperature": 1, "top_p": 0.9, "seed": 0, "ignore_eos": True, "logprobs": True}
    completions = generator.generate(BATCH, max_new_tokens=NEW, **options)
    for prompt, completion in zip(BATCH, completions, strict=True):
        expected = logprobs(model, [*prompt, *completion.tokens])[-NEW:]
        assert completion.logprobs == pytest.approx(expected, abs=limit)


@pytest.mark.parametrize("precision", LIMITS)
def test_log_probabilities(saved, precision):
    with engine(saved[0], precision) as generator:
        assert_agrees(generator, saved[1], LIMITS[precision])


def test_the_torch_back_end(saved):
    with engine(saved[0], backend="torch") as generator:
        assert_agrees(generator, saved[1], LIMITS["float32"])


# The third GPT-2 rank has no heads; three Qwen ranks copy their key-value heads.
@pytest.mark.parametrize(
    ("saved", "tp"), [("gpt2", 3), ("qwen3", 2), ("qwen3", 3)], indirect=["saved"]
)
def test_several_ranks(saved, tp):
    with engine(saved[0], tp=tp) as generator:
        assert_agrees(generator, saved[1], LIMITS["float32"])


def test_beams(saved):
    folder, model = saved
    width, new = (3, 3) if INTERPRETED else (20, 8)
    expected = model.generate(
        torch.tensor(PROMPTS[:1]),
        num_beams=width,
        num_return_sequences=3,
        max_new_tokens=new,
        min_new_tokens=new,
        output_scores=True,
        return_dict_in_generate=True,
    )
    with engine(folder) as generator:
        beams = generator.beam_search(
            PROMPTS[:1], beam_width=width, n=3, max_new_tokens=new, min_new_tokens=new
        )
    assert [list(beam.tokens) for beam in beams] == expected.sequences[:, LONG:].tolist()
    assert [b.score for b in beams] == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)
