import pytest

from gpt3dist import Generator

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
