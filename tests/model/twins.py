"""Tiny transformers models and their twins here."""

import functools
import threading
import types
from dataclasses import replace

import torch
import transformers

from gpt3dist.model.config import GPT3Config
from gpt3dist.model.layout import Shard
from gpt3dist.model.rope import RopeConfig
from gpt3dist.ops.interface import SingleRank
from gpt3dist.training.gathering import whole_tensors
from gpt3dist.training.module import GPT3Module

# 100 ids are two units of the vocabulary, so a third rank holds none.
VOCABULARY, HIDDEN, POSITIONS = 100, 24, 48
GPT = GPT3Config(
    vocab_size=VOCABULARY,
    hidden_size=HIDDEN,
    ffn_hidden_size=80,
    num_layers=2,
    num_attention_heads=4,
    num_kv_heads=4,
    head_size=6,
    max_positions=POSITIONS,
)
LLAMA = replace(
    GPT,
    num_attention_heads=6,  # in two groups: three ranks copy both key-value heads
    num_kv_heads=2,
    head_size=4,
    rope=RopeConfig(dims=4),
    normalization="rmsnorm",
    activation="swiglu",
    qkv_bias=False,
    dense_bias=False,
    mlp_bias=False,
    tied_head=False,
)
CONFIGS = {
    "gpt2": GPT,
    "gpt2-erf": replace(GPT, activation="gelu", scale_by_inverse_layer=True),
    "gpt2-post-ln": replace(GPT, post_layernorm_residual=True, query_key_layer_scaling=True),
    "llama": LLAMA,
    # A third rank has neither heads nor MLP columns.
    "qwen3": replace(
        LLAMA,
        num_attention_heads=2,
        num_kv_heads=1,
        ffn_hidden_size=40,
        qk_norm=True,
        qkv_bias=True,
        dense_bias=True,
        tied_head=True,
        sliding_windows=(0, 3),
    ),
}
_BUILDING = threading.Lock()
_RENAMED = {
    "transformer.": "",
    "model.": "",
    "wte": "word_embeddings",
    "embed_tokens": "word_embeddings",
    "wpe": "position_embeddings",
    "lm_head": "head",
    "ln_f": "final_norm",
    "ln_1": "input_norm",
    "ln_2": "post_attention_norm",
    "layernorm": "norm",
    "self_attn": "attention",
    "attn.c_proj": "attention.dense",
    "mlp.c_proj": "mlp.down",
    "c_fc": "up",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "dense",
    "q_norm": "query_norm",
    "k_norm": "key_norm",
    "_proj": "",
}


def oracle(name):
    with _BUILDING:  # ranks are threads
        return _oracle(name)


@functools.cache
def _oracle(name):
    config = CONFIGS[name]
    shared = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    if config.rope is None:
        settings = transformers.GPT2Config(
            n_embd=HIDDEN,
            n_inner=config.ffn_hidden_size,
            n_layer=config.num_layers,
            n_head=config.num_attention_heads,
            n_positions=POSITIONS,
            activation_function="gelu_new" if config.activation == "gelu_tanh" else "gelu",
            scale_attn_by_inverse_layer_idx=config.scale_by_inverse_layer,
            **shared,
        )
    else:
        family = transformers.LlamaConfig
        if config.qk_norm:
            family = transformers.Qwen3Config
            shared |= {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
        settings = family(
            hidden_size=HIDDEN,
            intermediate_size=config.ffn_hidden_size,
            num_hidden_layers=config.num_layers,
            num_attention_heads=config.num_attention_heads,
            num_key_value_heads=config.num_kv_heads,
            head_dim=config.head_size,
            max_position_embeddings=POSITIONS,
            rms_norm_eps=config.norm_epsilon,
            attention_bias=config.qkv_bias,
            tie_word_embeddings=config.tied_head,
            **shared,
        )
    model = transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for path, parameter in model.named_parameters():
        gain = parameter.ndim == 1 and path.endswith("weight")
        parameter.data.normal_(float(gain), 0.3, generator=generator)
    if config.post_layernorm_residual:
        for block in model.transformer.h:
            block.forward = types.MethodType(_post_layernorm_block, block)
    return model.eval()


def _post_layernorm_block(self, x, past_key_values, attention_mask, *_, **__):
    """y = LN(x); x = y + F(y), which neither transformers nor megatron-core offers."""
    y = self.ln_1(x)
    y = self.ln_2(y + self.attn(y, attention_mask=attention_mask)[0])
    return y + self.mlp(y)


def canonical(named):
    """transformers' parameters, or their gradients, in the canonical naming."""
    tensors = {}
    for name, tensor in named:
        tensor = tensor.detach().t() if ".c_" in name else tensor.detach()
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        name = "layers" + name[1:] if name.startswith("h.") else name
        name = "final_" + name if name == "norm.weight" else name
        if "c_attn" in name:
            for part, values in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                tensors[name.replace("attn.c_attn", f"attention.{part}")] = values
        else:
            tensors[name] = tensor
    return tensors


def twin(name, group=None, dtype=torch.float32, **changes):
    group = group or SingleRank()
    shard = Shard(replace(CONFIGS[name], **changes), group.size, group.rank)
    model = GPT3Module(shard, canonical(oracle(name).named_parameters()), group, dtype)
    model.jit_fusion = False
    return model


def gradients(model):
    return dict(whole_tensors(model, model.shard, model.group, gradients=True))


def tokens(rows=2, length=7, seed=0):
    ids = torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    ids[0, 0], ids[-1, -1] = 0, VOCABULARY - 1
    return ids
