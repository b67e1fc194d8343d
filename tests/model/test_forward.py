"""Masks, positions, the loss mask, incremental decoding and bad arguments."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from model.twins import CONFIGS, POSITIONS, canonical, oracle, tokens, twin
from parallel.thread_ranks import on_ranks
from torch.testing import assert_close

from gpt3dist.model.layout import Shard
from gpt3dist.model.transformer import Transformer
from gpt3dist.ops.interface import PlanLimits
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.reference import TorchBackend

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
IDS = tokens()


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3"])
def test_left_padding_and_positions_match_transformers(name):
    mask = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1] * 7])
    positions = (mask.cumsum(1) - 1).clamp_min(0) * 2
    want = oracle(name)(IDS, attention_mask=mask, position_ids=positions).logits
    model = twin(name)
    logits, loss, _ = model(IDS, mask, positions, labels=IDS.where(mask == 1, -100))
    assert_close(logits[mask == 1], want[mask == 1], **CLOSE)
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_megatron_mask_packs_documents_into_one_row():
    model, documents = twin("gpt2"), torch.arange(14) // 7
    hidden = (documents[:, None] != documents) | torch.ones(14, 14).triu(1).bool()
    packed = model(IDS.view(1, 14), hidden[None, None], torch.arange(14) % 7).logits
    assert_close(packed.view(2, 7, -1), oracle("gpt2")(IDS).logits, **CLOSE)


@pytest.mark.parametrize(
    ("lengths", "kept"),
    [
        ({}, ["1111111", "1111111"]),
        ({"prompts_len": [3, 9]}, ["1110000", "1111111"]),
        ({"prompts_len": torch.tensor([3, 1]), "inputs_len": [6, 8]}, ["0011100", "1111111"]),
        ({"inputs_len": torch.tensor([[2], [4]])}, ["1000000", "1110000"]),
    ],
)
def test_lengths_mask_the_loss(lengths, kept):
    kept = torch.tensor([[digit == "1" for digit in row] for row in kept])
    labels = tokens(seed=1).where(kept, -1)
    logits, loss, _ = twin("gpt2")(IDS, labels=labels, **lengths)
    assert_close(loss, F.cross_entropy(logits[kept], labels[kept]))


def test_the_loss_of_no_position_is_zero():
    model = twin("gpt2")
    loss = model(IDS, labels=IDS, prompts_len=[4, 4], inputs_len=[4, 2]).loss
    loss.backward()
    assert loss == 0
    assert model.clip_grad_norm_(1) == 0


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("tp", [1, 3])
def test_incremental_decoding_matches_one_pass(name, tp):
    ids = tokens(2, 36)
    want = oracle(name)(ids).logits

    def check(group):
        model = twin(name, group)
        model.sequence_parallel = True
        cache = model.inference_params(3, 36)
        parts = [model(x, inference_params=cache).logits for x in ids.split([15, 1, 1, 19], 1)]
        assert_close(torch.cat(parts, 1), want, **CLOSE)
        cache.sequence_len_offset = 20
        cache.swap_key_value_dict([1, 0, 1])
        logits = model(ids[[1, 0, 1], 20:22], inference_params=cache).logits
        assert_close(logits, want[[1, 0, 1], 20:22], **CLOSE)

    on_ranks(tp, check)


@pytest.mark.parametrize("name", CONFIGS)
def test_step_matches_transformers_and_never_drops_out(name):
    want = oracle(name)(IDS[:1]).logits[0, -2:]

    def check(group):
        config = replace(CONFIGS[name], hidden_dropout=0.5, attention_dropout=0.5)
        shard, ops = Shard(config, group.size, group.rank), TorchBackend()
        model = Transformer.load(shard, canonical(oracle(name).named_parameters()), ops, group)
        program = ops.compile(model.step, ops.kv_memory(shard.kv_shape, 1), PlanLimits(7, 2, 7))
        logits = program.run(Plan.build(IDS[0].tolist(), range(7), [0] * 7, [5, 6], [0]))
        assert_close(logits.values, want, **CLOSE)

    on_ranks(3, check)


def test_misused_inference_params_are_refused_and_stay_usable():
    model = twin("gpt2")
    cache = model.inference_params(2, 16)
    model(IDS[:1], inference_params=cache)
    for ids, message in [(tokens(3), "room for 2"), (tokens(1, 10), "of 16"), (IDS, "holds 1")]:
        with pytest.raises(ValueError, match=message):
            model(ids, inference_params=cache)
    with pytest.raises(ValueError, match="batch_idx"):
        cache.swap_key_value_dict([1])
    cache.sequence_len_offset += 7
    with pytest.raises(ValueError, match="advances the offset"):
        model(IDS[:1, :1], inference_params=cache)
    cache.sequence_len_offset = 6
    assert_close(model(IDS[:1, 6:], inference_params=cache)[0], model(IDS)[0][:1, 6:], **CLOSE)
    with pytest.raises(ValueError, match="max_sequence_length"):
        model.inference_params(1, POSITIONS + 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": None}, "either"),
        ({"inputs_embeds": torch.zeros(2, 7, 24)}, "either"),
        ({"input_ids": None, "inputs_embeds": torch.zeros(2, 7, 5)}, r"\[batch, length, 24\]"),
        ({"input_ids": IDS[0]}, r"\[batch, length\]"),
        ({"input_ids": IDS[:, :0]}, r"\[batch, length\]"),
        ({"input_ids": IDS.tolist()}, "must be a tensor"),
        ({"input_ids": IDS.float()}, "int64"),
        ({"input_ids": IDS + 1}, "one is 100"),
        ({"input_ids": tokens(1, POSITIONS + 1)}, "49 tokens .* 48 positions"),
        ({"position_ids": torch.arange(7) - 1}, "position_ids .* -1"),
        ({"attention_mask": torch.ones(2, 6)}, "attention_mask"),
        ({"attention_mask": torch.full((2, 7), -1e4)}, "0 for padding"),
        ({"attention_mask": torch.zeros(1, 1, 7, 7)}, "boolean"),
        ({"labels": IDS + 1}, "label 100"),
        ({"labels": IDS[:, 1:]}, "labels"),
        ({"labels": IDS, "prompts_len": [1]}, "prompts_len"),
        ({"labels": IDS, "inputs_len": [1, -1]}, "inputs_len"),
        ({"prompts_len": [1, 1]}, "need labels"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        twin("gpt2")(**{"input_ids": IDS} | arguments)
