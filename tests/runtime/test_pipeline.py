import dataclasses
import itertools

import pytest
from runtime.launching import workload

from gpt3dist import Generator
from gpt3dist.checkpoint import export, open_checkpoint
from gpt3dist.runtime.executor import InProcessExecutor


@pytest.fixture(scope="module")
def five_layers(tmp_path_factory):
    """random:tiny's two layers, repeated with other gains. Its embeddings are tied."""
    tiny = open_checkpoint("random:tiny")
    tensors = dict(tiny.tensors)
    for layer in range(2, 5):
        for name, tensor in tiny.tensors.items():
            if name.startswith(source := f"layers.{layer % 2}."):
                tensors[name.replace(source, f"layers.{layer}.")] = tensor[()] * (0.6 + layer / 9)
    config = dataclasses.replace(tiny.config, num_layers=5)
    folder = tmp_path_factory.mktemp("models") / "five"
    export(dataclasses.replace(tiny, config=config, tensors=tensors), folder, to="hf")
    return folder


@pytest.mark.parametrize(("tp", "pp", "quantize"), [(1, 3, None), (3, 2, "int8")])
def test_stages_give_one_ranks_bits_with_every_stage_busy(
    five_layers, monkeypatch, tp, pp, quantize
):
    with Generator(five_layers, device="cpu", quantize=quantize) as generator:
        expected = workload(generator)
    send, forward, moves = InProcessExecutor.send, InProcessExecutor.forward, []
    monkeypatch.setattr(InProcessExecutor, "send", lambda *x: moves.append(1) or send(*x))
    monkeypatch.setattr(InProcessExecutor, "forward", lambda x: moves.append(-1) or forward(x))
    with Generator(five_layers, device="cpu", quantize=quantize, tp=tp, pp=pp) as generator:
        assert workload(generator) == expected
        assert max(itertools.accumulate(moves)) == pp  # steps in flight
        # These plans are larger than a pipe holds, so a careless order of sends would deadlock.
        prompts = [[first, *range(200)] * 5 for first in (1, 2)]
        wide = generator.generate(prompts, n=300, seed=0, max_new_tokens=3, ignore_eos=True)
        assert [len(completion.tokens) for completion in wide] == [3] * 600


def test_stages_on_the_torch_back_end(tiny):
    with Generator("random:tiny", device="cpu", backend="torch", tp=2, pp=2) as generator:
        [ours] = generator.score("The tide went out")
    assert ours.logprobs == pytest.approx(tiny.score("The tide went out")[0].logprobs, abs=1e-4)


def test_more_stages_than_layers_are_refused():
    with pytest.raises(ValueError, match=r"pp \(3\) cannot exceed the 2 layers"):
        Generator("random:tiny", pp=3)
