import pytest
from server.serving import served

from gpt3dist import Generator


@pytest.fixture(scope="package")
def tiny():
    with Generator("random:tiny", threads=1, kv_memory="256MiB") as generator:
        yield generator


@pytest.fixture(scope="package")
def client(tiny):
    with served(tiny, name="tiny") as client:
        yield client


@pytest.fixture(scope="package")
def smollm():
    # Room for far less than one context, which a chat with no max_tokens must live with.
    with Generator("HuggingFaceTB/SmolLM2-135M-Instruct", kv_memory="8MiB") as generator:
        yield generator


@pytest.fixture(scope="package")
def chat_client(smollm):
    with served(smollm) as client:
        yield client


def pytest_itemcollected(item):
    # The openai client marks the completions route itself as deprecated.
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"))
