import contextlib
import functools

import pytest

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = "random:tiny"


@pytest.fixture(scope="session", params=[GPT2, SMOLLM], ids=["gpt2", "smollm"])
def real_model(request):
    return request.param


@pytest.fixture(scope="session")
def plain():
    """Gives a model's shared Generator: one rank, fp32 and no speculation."""
    from gpt3dist import Generator

    settings = {"device": "cpu", "dtype": "float32", "speculate": False}
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda model: stack.enter_context(Generator(model, **settings)))


@pytest.fixture(scope="session")
def tiny(plain):
    return plain(TINY)


@pytest.fixture(scope="session")
def gpt2(plain):
    return plain(GPT2)
