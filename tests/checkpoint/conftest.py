import pytest
from checkpoint.samples import tiny


@pytest.fixture(scope="session")
def gpt2():
    return tiny("gpt2")


@pytest.fixture(scope="session")
def llama():
    return tiny("llama")
