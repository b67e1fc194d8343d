import dataclasses

import torch

from gpt3dist.model.config import GPT3Config
from gpt3dist.model.layout import canonical_tensors
from gpt3dist.model.rope import RopeConfig
from gpt3dist.model.transformer import Transformer
from gpt3dist.ops.interface import PlanLimits, SingleRank

PAGES = 48
GPT = GPT3Config(
    vocab_size=250,
    hidden_size=16,
    ffn_hidden_size=24,
    num_layers=1,
    num_attention_heads=1,
    num_kv_heads=1,
    head_size=16,
    max_positions=64,
)
LLAMA = dataclasses.replace(
    GPT,
    num_attention_heads=2,
    head_size=8,
    rope=RopeConfig(dims=8),
    normalization="rmsnorm",
    activation="swiglu",
    qk_norm=True,
)


def build(ops, shard, group=None, pages=PAGES, **pipe):
    spread = 1.2 * shard.config.hidden_size**-0.5
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: (torch.randn(spec.shape, generator=generator) * spread).bfloat16()
        for name, spec in canonical_tensors(shard.config).items()
    }
    model = Transformer.load(shard, tensors, ops, group or SingleRank())
    memory = ops.kv_memory(shard.kv_shape, pages).fill_(torch.nan)
    limits = PlanLimits(1024, 256, shard.config.max_positions)
    return ops.compile(lambda batch: model.step(batch, **pipe), memory, limits), memory
