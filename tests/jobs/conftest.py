import pytest

from gpt3dist import Generator


@pytest.fixture(scope="module")
def tiny():
    with Generator("random:tiny", threads=1, device="cpu") as generator:
        yield generator
