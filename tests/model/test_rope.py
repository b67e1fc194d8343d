import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import GPTNeoXConfig, LlamaConfig
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXRotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from gpt3dist.checkpoint.hf_rope import rope_context, rope_from_hf, rope_to_hf
from gpt3dist.errors import CheckpointError
from gpt3dist.model.powf import powf
from gpt3dist.model.rope import RopeConfig, rope_table

HEAD = 96
ORIGINAL = "original_max_position_embeddings"
FACTORS = {
    "short_factor": [1 + n / 100 for n in range(HEAD // 2)],
    "long_factor": [1 + n / 3 for n in range(HEAD // 2)],
}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 4096}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 2048}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 3.0},
    "yarn": YARN,
    "yarn-betas": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False},
    "yarn-mscale": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    "yarn-given": YARN | {"factor": None, "attention_factor": 1.2},
    "longrope": {"rope_type": "longrope", ORIGINAL: 4096, **FACTORS},
    "longrope-factor": {"rope_type": "longrope", ORIGINAL: 4096, "factor": 7.0, **FACTORS},
    "llama3": LLAMA3 | {"factor": 6.0},
}
POSITIONS = [0, 1, 77, 4095, 4096, 8191, 8192, 8193, 30001, 131071]

each_scaling = pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)


def settings(scaling, **more):
    base = {"hidden_size": 2 * HEAD, "num_attention_heads": 2, "max_position_embeddings": 8192}
    return base | {"rope_theta": 500000.0, "rope_scaling": copy.deepcopy(scaling)} | more


def assert_matches(rope, rotary):
    """As in cached decoding: one position a call, in rising order."""
    for position in POSITIONS:
        cos, sin = rotary(torch.zeros(1), torch.tensor([[position]]))
        assert cos.shape[-1] == rope.dims
        expected = torch.cat([cos[0], sin[0]])[:, : rope.dims // 2]
        ours = rope_table(rope, range(position, position + 1))[0]
        torch.testing.assert_close(ours, expected, atol=5e-7, rtol=0)


def llama(config):
    return LlamaRotaryEmbedding(LlamaConfig(**copy.deepcopy(config)))


@each_scaling
def test_both_spellings_match_transformers(scaling):
    old = settings(scaling)
    new = LlamaConfig(**copy.deepcopy(old)).to_dict()
    assert "rope_parameters" in new and "rope_theta" not in new
    assert rope_from_hf(old, HEAD) == rope_from_hf(new, HEAD)
    assert_matches(rope_from_hf(old, HEAD), llama(old))


@each_scaling
def test_exports_match_transformers_and_read_back(scaling):
    rope = rope_from_hf(settings(scaling), HEAD)
    context = rope_context(rope, 8192)
    exported = settings(None, max_position_embeddings=context) | rope_to_hf(rope)
    exported = json.loads(json.dumps(exported))
    assert_matches(rope, llama(exported))
    assert {rope_from_hf(exported, HEAD)} == {rope}
    assert rope_context(rope, exported["max_position_embeddings"]) == context


@each_scaling
def test_an_entry_depends_on_its_position_alone(scaling):
    rope = rope_from_hf(settings(scaling), HEAD)
    for edge in (4096, 8192):
        block = range(edge - 21, edge + 22)
        alone = [rope_table(rope, range(position, position + 1)) for position in block]
        assert np.array_equal(rope_table(rope, block), np.concatenate(alone))


@pytest.mark.parametrize("name", ["default", "linear", "dynamic", "yarn", "llama3"])
def test_partial_rotation_matches_transformers(name):
    config = settings(SCALINGS[name] | {"partial_rotary_factor": 0.25, "rope_theta": 500000.0})
    rotary = GPTNeoXRotaryEmbedding(GPTNeoXConfig(**copy.deepcopy(config)))
    assert_matches(rope_from_hf(config, HEAD), rotary)


def test_every_partial_width_survives_export():
    for head in range(2, 130, 2):
        for dims in range(2, head + 1, 2):
            rope = RopeConfig(dims=dims)
            assert rope_from_hf(rope_to_hf(rope, head), head) == rope


def test_ntk_alpha_matches_hunyuan():
    from transformers import HunYuanDenseV1Config
    from transformers.models.hunyuan_v1_dense import modeling_hunyuan_v1_dense as hunyuan

    scaling = {"type": "dynamic", "alpha": 1000.0, "factor": 1.0, "beta_fast": 32, "mscale": 1.0}
    config = settings(scaling, head_dim=HEAD, max_position_embeddings=2**18)
    rope = rope_from_hf(config, HEAD)
    assert_matches(rope, hunyuan.HunYuanDenseV1RotaryEmbedding(HunYuanDenseV1Config(**config)))
    assert_matches(rope, llama(settings(None) | rope_to_hf(rope)))


def test_older_names():
    def read(scaling, **more):
        return rope_from_hf(settings(scaling, **more), HEAD)

    assert read({"type": "su", **FACTORS}, **{ORIGINAL: 4096}) == read(SCALINGS["longrope"])
    assert read({"type": "mrope", "mrope_section": [16, 16, 16]}) == read(None)
    assert read(YARN | {"mrope_section": [16, 16, 16]}) == read(YARN)


def test_usable_context():
    expected = {"default": 8192, "linear": 24576, "dynamic": 24576, "yarn": 16384, "llama3": 8192}
    for name, context in expected.items():
        assert rope_context(rope_from_hf(settings(SCALINGS[name]), HEAD), 8192) == context


@pytest.mark.parametrize(
    ("scaling", "named"),
    [
        ({"rope_type": "spiral"}, "spiral"),
        ({"factor": 2.0}, "factor"),
        ({"rope_type": "linear"}, "factor"),
        ({"rope_type": "linear", "factor": "2"}, "factor"),
        ({"rope_type": "linear", "factor": 2, "alpha": 2}, "alpha"),
        ({"rope_theta": float("nan")}, "theta"),
        ({"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.1}, "even number"),
        ({"full_attention": {"rope_type": "default"}}, "full_attention"),
        (YARN | {"extrapolation_factor": 0.5}, "extrapolation_factor"),
        (YARN | {ORIGINAL: 0}, ORIGINAL),
        (YARN | {"rope_theta": 1}, "theta"),
        (SCALINGS["longrope"] | {"long_factor": [1.0]}, "long_factor"),
        (SCALINGS["longrope"] | {"long_factor": 2}, "long_factor"),
        (SCALINGS["longrope"] | {"long_mscale": 1.2}, "long_mscale"),
        ("linear", "JSON object"),
    ],
)
def test_unsupported_settings_are_named(scaling, named):
    with pytest.raises(CheckpointError, match=named):
        rope_from_hf(settings(scaling), HEAD)


def test_interleaved_pairs_share_the_table_but_are_not_exported():
    rope = RopeConfig(dims=8, interleaved=True)
    half_split = replace(rope, interleaved=False)
    assert np.array_equal(rope_table(rope, range(9)), rope_table(half_split, range(9)))
    with pytest.raises(CheckpointError, match="interleaved"):
        rope_to_hf(rope)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="the blocks in which torch computes powers follow the vector width",
)
@pytest.mark.parametrize("dims", [8, 64, 80, 128, 256])
def test_powers_have_torchs_bits(dims):
    thetas = [1e4, 1e5, 5e5, 1e6, *10 ** np.random.default_rng(dims).uniform(1, 8, 100)]
    exponents = torch.arange(0, dims, 2).float() / dims
    expected = torch.stack([float(theta) ** exponents for theta in thetas])
    assert np.array_equal(powf(np.float32(thetas), exponents.numpy()), expected)
