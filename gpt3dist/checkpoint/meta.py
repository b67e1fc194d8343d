"""Meta's consolidated LLaMA shards."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.families import config_from_hf
from gpt3dist.checkpoint.files import read_json
from gpt3dist.checkpoint.hf_rope import llama3_scaling
from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.naming import Naming
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.torch_file import read_torch, tensors_in
from gpt3dist.errors import unsupported
from gpt3dist.model.config import GPT3Config
from gpt3dist.text import has_tokenizer, load_tokenizer

_NAMES = Naming(
    modules={"word_embeddings": "tok_embeddings", "final_norm": "norm", "head": "output"},
    layer_prefix="layers.{}.",
    layer_modules={
        "input_norm": "attention_norm",
        **{f"attention.{part}": f"attention.w{part[0]}" for part in ("query", "key", "value")},
        "attention.dense": "attention.wo",
        "post_attention_norm": "ffn_norm",
        "mlp.gate": "feed_forward.w1",
        "mlp.up": "feed_forward.w3",
        "mlp.down": "feed_forward.w2",
    },
)
# Keys of Meta's LLaMA 4 and quantized models, and of Mistral's files of the same name. Each changes
# the arithmetic where it is set. Vision models are refused for the tensors that they add.
_REFUSED = (
    *("attention_chunk_size", "attn_temperature_tuning", "ffn_exp", "nope_layer_interval"),
    *("use_qk_norm", "moe_args", "quantization_args", "lora_args"),
    *("hidden_dim", "sliding_window", "ragged_attention", "moe", "lora", "yarn", "quantization"),
    *("llama_4_scaling", "tied_embeddings", "kv_lora_rank", "q_lora_rank"),
)
_WORDS = "tok_embeddings.weight"
_LLAMA3_VOCABULARY = 128256


def describe_meta(folder: Path) -> GPT3Config | None:
    """The model, from small files alone. None if only the weights tell its vocabulary's size."""
    params, home = _read_params(folder), _tokenizer_home(folder)
    size = params.get("vocab_size") or (home and load_tokenizer(home).vocab_size)
    return _config(params, size) if size else None


def _read_params(folder: Path) -> dict[str, Any]:
    given = read_json(folder / "params.json")
    params = {name: value for name, value in given.items() if value not in (None, -1)}
    for name in filter(params.get, _REFUSED):
        raise unsupported(name, params[name])
    return params


def _tokenizer_home(folder: Path) -> Path | None:
    shared = folder.parent / "tokenizer.model"  # LLaMA 1 and 2 keep one for all sizes
    return folder if has_tokenizer(folder) else shared if shared.is_file() else None


def read_meta(folder: Path) -> Checkpoint:
    params = _read_params(folder)
    shape = _config(params, 1)  # checks the sizes before they decide which files to read

    def read(rank: int) -> dict[str, Stored]:
        state = tensors_in(read_torch(folder / f"consolidated.{rank:02d}.pth"))
        return {name: state[name] for name in state if not name.endswith("rope.freqs")}

    first, hidden = read(0), params["dim"]
    shards = (tensor.shape[0] for name, tensor in first.items() if name.endswith("wq.weight"))
    width = shape.num_attention_heads * shape.head_size
    ranks = [first, *map(read, range(1, width // next(shards, width)))]
    rows = _NAMES.stored_vocabulary(ranks, folder)
    by_columns = first[_WORDS].shape[-1] != hidden  # LLaMA 1 and 2
    config = _config(params, rows // len(ranks) if by_columns else rows)
    stored = _NAMES.join_ranks(config, ranks, folder)
    stored[_WORDS] = lazy.join([state[_WORDS] for state in ranks], dim=int(by_columns))
    home = _tokenizer_home(folder)
    llama3 = config.vocab_size >= _LLAMA3_VOCABULARY
    return Checkpoint(
        format="meta",
        saved_layout=f"tp {len(ranks)}",
        config=config,
        tensors=_NAMES.unpack(config, stored, folder),
        bos_id=128000 if llama3 else 1,
        eos_ids=(128001, 128008, 128009) if llama3 else (2,),
        tokenizer=functools.partial(load_tokenizer, home) if home else None,
    )


def _config(params: Mapping[str, Any], vocab_size: int) -> GPT3Config:
    hidden, unit = params["dim"], params.get("multiple_of", 256)
    ffn = int(params.get("ffn_dim_multiplier", 1) * int(8 * hidden / 3))
    llama3 = vocab_size >= _LLAMA3_VOCABULARY
    theta, scaling = params.get("rope_theta", 500000.0 if llama3 else 10000.0), None
    # params.json records neither the context nor the factor; these are the published models'.
    context = 8192 if llama3 else 16384 if theta == 1e6 else 4096
    if params.get("use_scaled_rope"):
        factor = params.get("rope_scaling_factor", 32.0 if hidden in (2048, 3072) else 8.0)
        context, scaling = 131072, llama3_scaling(factor)
        scaling["high_freq_factor"] = params.get("rope_high_freq_factor", 4.0)
    config = config_from_hf(
        {
            "model_type": "llama",
            "vocab_size": vocab_size,
            "hidden_size": hidden,
            "intermediate_size": -(-ffn // unit) * unit,
            "num_hidden_layers": params["n_layers"],
            "num_attention_heads": params["n_heads"],
            "num_key_value_heads": params.get("n_kv_heads"),
            "head_dim": params.get("head_dim"),
            "rms_norm_eps": params.get("norm_eps", 1e-5),
            "max_position_embeddings": params.get("max_seq_len", context),
            "rope_theta": theta,
            "rope_scaling": scaling,
        }
    )
    assert config.rope
    return dataclasses.replace(config, rope=dataclasses.replace(config.rope, interleaved=True))
