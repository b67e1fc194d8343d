import pytest
import torch
import torch.nn.functional as F
from model.twins import canonical, gradients, oracle, tokens, twin
from parallel.thread_ranks import on_ranks
from torch.testing import assert_close

from gpt3dist.training import module
from gpt3dist.training.dropout import RandomStream

RATES = {"hidden_dropout": 0.2, "attention_dropout": 0.3}
CPU = torch.device("cpu")


def trained(model):
    loss = model(tokens(), labels=tokens(seed=1)).loss
    loss.backward()
    return loss, gradients(model)


def test_transformers_gives_the_same_gradients_with_the_same_masks(monkeypatch):
    masks, draw = [], RandomStream.separate
    monkeypatch.setattr(RandomStream, "separate", lambda *a: masks.append(draw(*a)) or masks[-1])
    got = trained(twin("gpt2", **RATES))

    def replay(x, *_, **__):
        keep = masks.pop(0)
        if x.ndim == 4:
            return x * keep.transpose(0, 1) / (1 - RATES["attention_dropout"])
        return x * keep.view_as(x) / (1 - RATES["hidden_dropout"])

    monkeypatch.setattr(F, "dropout", replay)
    model = oracle("gpt2")
    model.zero_grad()
    loss = F.cross_entropy(model(tokens()).logits.mT, tokens(seed=1))
    loss.backward()
    want = loss, canonical((path, p.grad) for path, p in model.named_parameters())
    assert not masks
    assert_close(got, want, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
@pytest.mark.parametrize("tp", [2, 3])
def test_masks_do_not_depend_on_the_degree_or_on_recomputing(name, tp, monkeypatch):
    monkeypatch.setattr(module, "shared_seed", lambda *_: 7)  # threads race for torch's generator
    want = trained(twin(name, **RATES))
    assert abs(want[0] - trained(twin(name))[0]) > 0.01

    def check(group):
        for thrifty in (False, True):
            model = twin(name, group, **RATES)
            model.sequence_parallel = model.activation_checkpointing = thrifty
            assert_close(trained(model), want, atol=1e-5, rtol=1e-4)

    on_ranks(tp, check)


def test_ranks_that_drew_different_seeds_agree():
    def states(group):
        return twin("gpt2", group, **RATES)(tokens(), output_hidden_states=True).hidden_states

    assert_close(*on_ranks(2, states), atol=0, rtol=0)


def test_masks_are_independent_across_heads_draws_blocks_and_seeds():
    stream = RandomStream(0, 0, CPU)
    masks = [*stream.separate(range(2), [20_000], 0.25), stream.shared([20_000], 0.25)]
    masks += [RandomStream(*key, CPU).shared([20_000], 0.25) for key in [(0, 1), (1, 0)]]
    masks = torch.stack(masks).float()
    assert_close(masks.mean(1), torch.full([5], 0.75), atol=0.015, rtol=0)
    assert_close(masks.corrcoef(), torch.eye(5), atol=0.03, rtol=0)


def test_dropout_follows_the_seed_and_stops_outside_training():
    model, plain = twin("gpt2", **RATES), twin("gpt2")(tokens()).logits
    torch.manual_seed(3)
    first, second = model(tokens()).logits, model(tokens()).logits
    torch.manual_seed(3)
    assert torch.equal(model(tokens()).logits, first)
    assert not torch.equal(first, second)
    assert_close(model(tokens(), inference_params=model.inference_params(2, 7)).logits, plain)
    assert_close(model.eval()(tokens()).logits, plain)


def test_an_impossible_rate_is_refused():
    with pytest.raises(ValueError, match="hidden_dropout"):
        twin("gpt2", hidden_dropout=1.0)(tokens())
