import pytest

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session", params=[GPT2, SMOLLM], ids=["gpt2", "smollm"])
def real_model(request):
    return request.param
