"""Residual layouts, score adjustments and multipliers, against their definitions in plain torch.

The families that use them are compared with transformers under tests/checkpoint.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from native.small_models import TRAITS, logits, program, weights
from parallel.thread_ranks import on_ranks
from torch.testing import assert_close
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from gpt3dist.model.alibi import alibi_slopes
from gpt3dist.model.layout import Shard
from gpt3dist.model.rope import RopeConfig
from gpt3dist.ops.interface import SingleRank
from gpt3dist.ops.plan import Plan
from gpt3dist.ops.reference import TorchBackend
from gpt3dist.training.gathering import whole_tensors
from gpt3dist.training.module import GPT3Module

IDS = torch.from_numpy(np.random.default_rng(0).integers(0, 70, 20))
CLOSE = {"atol": 3e-5, "rtol": 1e-4}
ACTIVATIONS = {
    "relu": lambda gate, up: up.relu(),
    "gelu_tanh": lambda gate, up: F.gelu(up, approximate="tanh"),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: F.gelu(gate) * up,
    "geglu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": lambda gate, up: (
        gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)
    ),
}


def definition(c, w):
    """The logits of IDS. A linear layer or a norm that the model lacks changes nothing."""
    at = torch.arange(len(IDS))

    def linear(name, x):
        held = f"{name}.weight" in w
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias")) if held else x

    def norm(name, x):
        if f"{name}.weight" not in w:
            return x
        if c.normalization == "rmsnorm":
            return F.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], c.norm_epsilon)
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"], c.norm_epsilon)

    def cap(x, limit):
        return limit * (x / limit).tanh() if limit else x

    def rotate(x, rope):
        angles = at[:, None] * rope.theta ** -(torch.arange(0, rope.dims, 2) / rope.dims)
        a, b = x[..., : rope.dims].chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin, x[..., rope.dims :]], -1)

    def attention(i, x):
        name, window = f"layers.{i}.attention", c.sliding_windows and c.sliding_windows[i]
        q, k, v = (
            norm(f"{name}.{part}_norm", linear(f"{name}.{part}", x))
            .clamp(-(c.clip_qkv or 1e9), c.clip_qkv or 1e9)
            .unflatten(1, (-1, c.head_size))
            .transpose(0, 1)
            for part in ("query", "key", "value")
        )
        k, v = (y.repeat_interleave(len(q) // len(y), 0) for y in (k, v))
        if c.rope and i not in c.layers_without_rope:
            q, k = (rotate(y, (window and c.window_rope) or c.rope) for y in (q, k))
        scores = cap(q @ k.mT * c.head_size**-0.5, c.attention_softcap)
        if c.alibi:
            kind = torch.bfloat16 if c.alibi_bfloat16 else torch.float32
            slopes = torch.from_numpy(alibi_slopes(len(q))).to(kind)
            scores = scores + (slopes[:, None, None] * at).float() * c.alibi_scale
        distance = at[:, None] - at
        shares = scores.exp() * ((distance >= 0) & (distance < (window or len(at))))
        sinks = w[f"{name}.sinks.weight"].exp()[:, None, None] if c.attention_sinks else 0
        y = (shares / (shares.sum(-1, keepdim=True) + sinks) @ v).transpose(0, 1).flatten(1)
        if c.attention_output_gate:
            y = y * linear(f"{name}.gate", x).sigmoid()
        return linear(f"{name}.dense", y)

    def mlp(i, x):
        gate, up = (linear(f"layers.{i}.mlp.{part}", x) for part in ("gate", "up"))
        return linear(f"layers.{i}.mlp.down", ACTIVATIONS[c.activation](gate, up))

    x = linear("project_in", w["word_embeddings.weight"][IDS]) * c.embedding_multiplier
    x = norm(
        "embedding_norm", x + w["position_embeddings.weight"][at] if c.learned_positions else x
    )
    for i in range(c.num_layers):
        start = x
        second = "input" if c.residual == "parallel_shared_norm" else "post_attention"
        for sublayer, before in ((attention, "input"), (mlp, second)):
            after = f"layers.{i}.{sublayer.__name__}_output_norm"
            y = sublayer(
                i, norm(f"layers.{i}.{before}_norm", start if "parallel" in c.residual else x)
            )
            if c.residual == "post_norm":
                x = norm(after, x + y * c.residual_multiplier)
            else:
                x = x + norm(after, y) * c.residual_multiplier
    x = linear("project_out", norm("final_norm", x)) * c.logit_multiplier
    return cap(linear("word_embeddings" if c.tied_head else "head", x), c.logit_softcap)


@pytest.mark.parametrize("name", TRAITS)
def test_the_torch_back_end_follows_the_definition(name):
    config = TRAITS[name]
    expected, model = definition(config, weights(config)), program(config, TorchBackend())
    for rows, outputs in [(np.arange(18), [3, 17]), (np.arange(18, 20), [0, 1])]:
        plan = Plan.build(IDS.numpy()[rows], rows, 0 * rows, outputs, [2, 1])
        assert_close(logits(model, plan), expected[rows[outputs]], **CLOSE)


@pytest.mark.parametrize("name", TRAITS)
@pytest.mark.parametrize(("tp", "thrifty"), [(1, False), (3, False), (5, True)])
def test_training_has_the_definitions_gradients(name, tp, thrifty):
    config, labels = TRAITS[name], IDS.roll(1)
    tensors = {key: value.requires_grad_() for key, value in weights(config).items()}
    expected = definition(config, tensors)
    F.cross_entropy(expected, labels).backward()

    def check(group):
        model = GPT3Module(Shard(config, tp, group.rank), weights(config), group)
        model.jit_fusion = False
        model.sequence_parallel = model.activation_checkpointing = thrifty
        output = model(IDS[None], labels=labels[None])
        output.loss.backward()
        assert_close(output.logits[0], expected, **CLOSE)
        found = dict(whole_tensors(model, model.shard, group, gradients=True))
        assert_close(found, {key: value.grad for key, value in tensors.items()}, **CLOSE)

    on_ranks(tp, check)


@pytest.mark.parametrize("name", ["parallel", "sandwich"])
def test_the_module_decodes_incrementally(name):
    config = TRAITS[name]
    model = GPT3Module(Shard(config), weights(config), SingleRank()).eval()
    cache = model.inference_params(1, len(IDS))
    found = [model(part[None], inference_params=cache).logits[0] for part in IDS.split(7)]
    assert_close(torch.cat(found), definition(config, weights(config)), **CLOSE)


@pytest.mark.parametrize("heads", [1, 6, 16, 112])
def test_alibi_slopes_are_those_of_transformers(heads):
    theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    assert_close(torch.from_numpy(alibi_slopes(heads)), theirs, atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"residual": "diagonal"},
        {"residual_multiplier": 0},
        {"logit_softcap": float("nan")},
        {"embedding_size": 0},
        {"head_bias": True},
        {"post_layernorm_residual": True},
        {"qk_norm_across_heads": True},
        {"window_rope": RopeConfig(dims=8, kind="dynamic", original_positions=8)},
    ],
)
def test_settings_that_have_no_meaning_are_refused(changes):
    with pytest.raises(ValueError, match=next(iter(changes)).split("_")[0]):
        replace(TRAITS["sandwich"], **changes)
