import pytest

from gpt3dist import Generator
from gpt3dist.ops.triton.program import GraphProgram

from .twins import DEVICE, quiet

pytestmark = quiet
PROMPT = "The tide went out, and it did not come back"  # long enough for beams to share pages


@pytest.fixture(scope="module")
def engines():
    with (
        Generator("random:tiny", backend="triton", device=DEVICE, kv_memory="4MiB") as ours,
        Generator("random:tiny", backend="torch", device="cpu", kv_memory="4MiB") as twin,
    ):
        yield ours, twin


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("generate", {"temperature": 0, "top_logprobs": 2}),
        ("generate", {"temperature": 0.9, "top_p": 0.8, "top_k": 50, "seed": 1}),
        ("beam_search", {"beam_width": 3, "n": 2, "repetition_penalty": 1.3}),
    ],
)
def test_same_completions_as_the_torch_back_end(engines, method, options):
    ours, expected = (
        getattr(engine, method)([PROMPT, "a"], max_new_tokens=3, logprobs=True, **options)
        for engine in engines
    )
    assert [c.tokens for c in ours] == [c.tokens for c in expected]
    for completion, twin in zip(ours, expected, strict=True):
        assert completion.logprobs == pytest.approx(twin.logprobs, abs=1e-4)


def assert_queued(monkeypatch, tp, prompts, options, expected, rows):
    """`rows` are each step's that were queued before their token was known."""
    run, queued = GraphProgram.run, []

    def watched(program, plan):
        queued.append(int((plan.tokens < 0).sum()))
        return run(program, plan)

    monkeypatch.setattr(GraphProgram, "run", watched)
    with Generator("random:tiny", backend="triton", device=DEVICE, kv_memory="4MiB", tp=tp) as ours:
        found = ours.generate(prompts, **options)
    assert queued == rows
    for completion, twin in zip(found, expected, strict=True):
        assert completion.tokens == twin.tokens
        assert completion.logprobs == pytest.approx(twin.logprobs, abs=1e-4)


@pytest.mark.parametrize("tp", [1, 2], ids="tp{}".format)
def test_samples_are_queued_before_their_tokens_are_read(engines, monkeypatch, tp):
    prompts = ["a", "bc", "d"]  # three rows are padded to four
    options = {"max_new_tokens": 5, "seed": 1, "no_repeat_ngram_size": 1, "logprobs": True}
    # The first sample ends when its next row is already queued.
    options["stop_token_ids"] = engines[1].generate(prompts, **options)[0].tokens[2:3]
    expected = engines[1].generate(prompts, **options)
    assert [len(completion.tokens) for completion in expected] == [3, 5, 5]
    assert_queued(monkeypatch, tp, prompts, options, expected, [0, 3, 3, 3, 2])


@pytest.mark.parametrize("tp", [1, 2], ids="tp{}".format)
def test_beams_are_queued_before_their_parents_are_known(engines, monkeypatch, tp):
    prompts = [PROMPT[:14], PROMPT[:32]]  # one crosses into a new page, and one starts there
    options = {"max_new_tokens": 5, "beam_width": 3, "n": 3, "logprobs": True}
    # The device must pass over the best beam's second token.
    options["stop_token_ids"] = engines[1].generate(prompts, **options)[0].tokens[1:2]
    expected = engines[1].generate(prompts, **options)
    assert_queued(monkeypatch, tp, prompts, options, expected, [0, 6, 6, 6, 6])
