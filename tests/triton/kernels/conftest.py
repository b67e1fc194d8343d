import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield
