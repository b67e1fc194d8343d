"""Loss and gradients against transformers, on every rank and in every mode."""

import pytest
import torch
import torch.nn.functional as F
from model.twins import CONFIGS, canonical, gradients, oracle, tokens, twin
from parallel.thread_ranks import on_ranks
from torch.testing import assert_close

from gpt3dist.ops.reference import fused

CLOSE = {"atol": 1e-5, "rtol": 1e-4}


def expected(name, labels, **inputs):
    model = oracle(name)
    model.zero_grad()
    logits = model(**inputs).logits
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    loss.backward()
    return logits, loss, canonical((path, p.grad) for path, p in model.named_parameters())


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("tp", [1, 2, 3])
def test_loss_and_gradients_match_transformers(name, tp):
    ids, labels = tokens(), tokens(seed=1)
    labels[0, 2] = -100
    want = expected(name, labels, input_ids=ids)

    def check(group):
        for split, recompute in [(False, False), (True, False), (False, True), (True, True)]:
            model = twin(name, group)
            model.sequence_parallel, model.activation_checkpointing = split, recompute
            output = model(ids, labels=labels)
            output.loss.backward()
            assert_close((output.logits, output.loss, gradients(model)), want, **CLOSE)

    on_ranks(tp, check)


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3"])
def test_clipped_steps_keep_every_copy_equal_to_the_whole_model(name):
    """Accumulated gradients, fewer rows than ranks, and a loss taken from the gathered logits."""
    batches = [(tokens(), tokens(seed=1)), (tokens(1, 2), tokens(1, 2, seed=1))]
    reference = oracle(name)
    reference.zero_grad()
    for ids, labels in batches:
        F.cross_entropy(reference(ids).logits.mT, labels).backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
    stepped = canonical((path, p - p.grad) for path, p in reference.named_parameters())
    assert norm > 0.5

    def check(group):
        model = twin(name, group)
        model.sequence_parallel = True
        for ids, labels in batches:
            F.cross_entropy(model(ids).logits.mT, labels).backward()
        assert_close(model.clip_grad_norm_(0.5), norm, **CLOSE)
        torch.optim.SGD(model.parameters(), lr=1).step()
        want = type(model)(model.shard, stepped, group)
        assert_close(model.state_dict(), want.state_dict(), **CLOSE)

    on_ranks(3, check)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_embeddings_and_hidden_states_carry_gradients(name):
    embeds = torch.randn(2, 5, 24, generator=torch.Generator().manual_seed(0))

    def run(model):
        x = embeds.clone().requires_grad_()
        states = model(inputs_embeds=x, output_hidden_states=True).hidden_states
        return states, torch.autograd.grad(sum(state.sin().mean() for state in states), x)

    want = run(oracle(name))

    def check(group):
        for split in (False, True):
            model = twin(name, group)
            model.sequence_parallel = split
            assert_close(run(model), want, **CLOSE)

    on_ranks(3, check)


def test_the_loss_sends_no_logits():
    def widest(group):
        model, sent, gather = twin("gpt2", group), [], group.all_gather
        group.all_gather = lambda x, *rest: sent.append(x.numel()) or gather(x, *rest)
        output = model(tokens(), labels=tokens(seed=1), parallel_output=True)
        output.loss.backward()
        return output.logits.shape[-1], max(sent)

    assert on_ranks(2, widest) == [(64, 2 * 14), (36, 2 * 14)]


def test_checkpointing_and_sequence_parallelism_keep_less():
    def kept(group):
        sizes = []
        for split, recompute in [(False, False), (True, False), (True, True)]:
            model, saved = twin("gpt2", group), {}
            model.sequence_parallel, model.activation_checkpointing = split, recompute

            def pack(x, saved=saved):
                saved[x.untyped_storage().data_ptr()] = x.untyped_storage()
                return x

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
                model(tokens(8, 8), parallel_output=True)
            sizes.append(sum(storage.nbytes() for storage in saved.values()))
        return sizes

    for plain, split, recomputed in on_ranks(2, kept):
        assert plain - split >= 10 * 32 * 24 * 4  # half the rows at 5 norms and 5 column layers
        assert recomputed < split / 2


@pytest.mark.parametrize("kind", ["weights", "autocast", "cast"])
def test_bfloat16_training_is_close_to_float32(kind):
    ids, labels = tokens(), tokens(seed=1)
    _, loss, want = expected("gpt2", labels, input_ids=ids)

    def check(group):
        model = twin("gpt2", group, torch.bfloat16 if kind == "weights" else torch.float32)
        model = model.bfloat16() if kind == "cast" else model
        model.sequence_parallel = model.activation_checkpointing = True
        with torch.autocast("cpu", enabled=kind == "autocast"):
            got = model(ids, labels=labels).loss
        got.backward()
        assert 0 < abs(got - loss) < 0.05
        found = gradients(model)
        error = torch.cat([(found[key] - want[key]).flatten() for key in want]).norm()
        assert error < 0.15 * torch.cat([value.flatten() for value in want.values()]).norm()

    on_ranks(2, check)


def test_layer_scaling_keeps_float16_scores_finite():
    def logits(scaling):
        model = twin("gpt2", dtype=torch.float16, query_key_layer_scaling=scaling)
        qkv = model.layers[1].self_attention.query_key_value
        qkv.weight.data[:48], qkv.bias.data[:48] = 0, 200  # scores of 200 * 200 * sqrt(6)
        return model(tokens()).logits

    assert logits(True).isfinite().all()
    assert not logits(False).isfinite().all()


@pytest.mark.parametrize("fp32", [False, True])
def test_fp32_residual_sets_the_type_of_the_stream(fp32):
    model = twin("gpt2", dtype=torch.bfloat16, fp32_residual=fp32)
    stream = model(tokens(), output_hidden_states=True).hidden_states[1]
    assert stream.dtype == (torch.float32 if fp32 else torch.bfloat16)
    assert model.eval()(tokens(), output_hidden_states=True).hidden_states[1].dtype == torch.float32


def test_compiled_fusions_match_the_plain_ones(monkeypatch):
    used, compiled = set(), fused.compiled
    monkeypatch.setattr(fused, "compiled", lambda f: used.add(f.__name__) or compiled(f))

    def run(jit, training=True):
        model = twin("gpt2", hidden_dropout=0.1, attention_dropout=0.1).train(training)
        model.jit_fusion = model.activation_checkpointing = jit
        torch.manual_seed(0)
        loss = model(tokens(), labels=tokens(seed=1)).loss
        loss.backward()
        return loss, gradients(model)

    run(jit=True, training=False)
    want = run(jit=False)
    assert not used
    assert_close(run(jit=True), want, **CLOSE)
    assert used == {"bias_activation", "bias_dropout_add", "scale_mask_softmax"}
