import contextlib
import functools
import os
import sys

import pytest

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = "random:tiny"
# A worker takes a whole file, so these go first. Started late, one would run on alone at the end.
SLOWEST_FILES = "test_interpreter.py", "test_compile.py", "test_self_test.py"


def pytest_configure():
    if os.environ.get("TRITON_INTERPRET") == "1":
        from quick_interpreter import speed_up

        speed_up()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Before any fixture: peft and transformers draw new weights from torch's global generator."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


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
