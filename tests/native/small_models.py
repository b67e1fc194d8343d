"""Models of awkward sizes, compiled for a back end."""

from functools import partial

import torch

from gpt3dist.model.config import GPT3Config
from gpt3dist.model.layout import Shard, canonical_tensors
from gpt3dist.model.rope import RopeConfig
from gpt3dist.model.transformer import Transformer
from gpt3dist.ops.interface import PlanLimits, SingleRank
from gpt3dist.ops.native.backend import NativeBackend
from gpt3dist.ops.native.library import ThreadPool

LLAMA = {"normalization": "rmsnorm", "activation": "swiglu", "tied_head": False}
NO_BIAS = {"qkv_bias": False, "dense_bias": False, "mlp_bias": False}


def config(vocab, hidden, ffn, heads, kv_heads, head_size, **more):
    return GPT3Config(
        vocab_size=vocab, hidden_size=hidden, ffn_hidden_size=ffn, num_layers=2,
        num_attention_heads=heads, num_kv_heads=kv_heads, head_size=head_size,
        max_positions=320, **more,
    )  # fmt: skip


CONFIGS = {
    "gpt": config(203, 200, 1300, 3, 3, 64),
    "odd": config(65, 37, 71, 5, 5, 7, activation="gelu", post_layernorm_residual=True),
    "llama": config(130, 96, 650, 6, 2, 80, rope=RopeConfig(dims=80), **LLAMA, **NO_BIAS),
    "windowed": config(
        64, 48, 100, 4, 1, 24, rope=RopeConfig(dims=12, interleaved=True), qk_norm=True,
        sliding_windows=(21, 0), scale_by_inverse_layer=True, **LLAMA,
    ),
    "wide": config(70, 1100, 40, 1, 1, 144, **LLAMA),  # several groups, each cut into spans
    "relu": config(70, 16, 33, 1, 1, 128, activation="squared_relu", qk_norm=True),
}  # fmt: skip
# Between them, every residual layout and every setting beyond GPT's and LLaMA's.
TRAITS = {
    "parallel": config(
        130, 40, 70, 6, 6, 8, residual="parallel", alibi=True, embedding_norm=True,
        activation="geglu", attention_output_gate=True, sliding_windows=(0, 9),
    ),
    "shared_norm": config(
        130, 40, 70, 3, 1, 20, residual="parallel_shared_norm", alibi=True, alibi_scale=0.25,
        alibi_bfloat16=True, head_bias=True, tied_head=False, logit_multiplier=0.5,
    ),
    "post_norm": config(
        70, 40, 70, 2, 2, 16, residual="post_norm", final_norm=False, embedding_size=21,
        activation="relu", embedding_multiplier=2.0,
    ),
    "output_norm": config(
        70, 40, 70, 6, 2, 12, residual="output_norm", qk_norm_across_heads=True, clip_qkv=1.5,
        rope=RopeConfig(dims=12), layers_without_rope=(1,), residual_multiplier=0.7, **LLAMA,
    ),
    "sandwich": config(
        200, 40, 70, 4, 2, 16, residual="sandwich_norm", activation="geglu_tanh",
        rope=RopeConfig(dims=16), window_rope=RopeConfig(dims=8, theta=50.0),
        sliding_windows=(5, 0), embedding_multiplier=6.0, attention_softcap=1.5, logit_softcap=2.0,
    ),
    "sinks": config(
        70, 40, 70, 4, 2, 16, attention_sinks=True, activation="clamped_swiglu",
        rope=RopeConfig(dims=16), sliding_windows=(5, 0), residual_multiplier=0.3,
    ),
}  # fmt: skip
# Precision, and the error allowed relative to the logits' size: a few roundings of the format.
MODES = {
    "fp32": ("float32", None, 1e-5),
    "fp16": ("float16", None, 4e-3),
    "bf16": ("bfloat16", None, 3e-2),
    "int8": ("float32", "int8", 6e-2),  # the twin rounds without rotating first
}


def weights(config):
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for index, (name, (_, shape)) in enumerate(canonical_tensors(config).items()):
        values = torch.randn(shape, generator=generator) * (shape[-1] ** -0.5 if shape[1:] else 0.1)
        values += name.endswith("norm.weight")
        if config.activation == "clamped_swiglu" and name.endswith(("gate.bias", "up.bias")):
            values *= 60  # so that some units reach the limits
        tensors[name] = values.t().contiguous().t() if index % 3 == 0 else values  # as Conv1D is
    return tensors


def program(config, ops, shard=None, group=None, tensors=None, rows=320, **stage):
    shard = shard or Shard(config)
    model = Transformer.load(shard, tensors or weights(config), ops, group or SingleRank())
    for table in model.rope_tables.values():
        table.extend(rows)
    memory = ops.kv_memory(shard.kv_shape, rows // 5)
    return ops.compile(partial(model.step, **stage), memory, PlanLimits(rows, rows, rows))


def native(config, mode, isa=None, threads=2, **more):
    return program(config, NativeBackend(*MODES[mode][:2], ThreadPool(threads, False, isa)), **more)


def logits(program, plan):
    result = program.run(plan)
    return result.values if hasattr(result, "values") else torch.tensor(result.slot.array(plan))


def error(found, expected):
    return float((found - expected).norm() / expected.norm())
