"""ModelScope GPT-3, in its distributed and plain layouts."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpt3dist.checkpoint.deepspeed import rank_file
from gpt3dist.checkpoint.files import read_json, write_json
from gpt3dist.checkpoint.generation_settings import generation_fields
from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.megatron_args import args_from_config, config_from_args, stored_dtype
from gpt3dist.checkpoint.megatron_state import State, legacy_naming
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.target import Target, conformed
from gpt3dist.checkpoint.torch_file import read_torch, tensors_in, write_torch
from gpt3dist.checkpoint.vocabulary import resized
from gpt3dist.model.config import GPT3Config
from gpt3dist.text import has_tokenizer, load_tokenizer
from gpt3dist.text.fast import JiebaTokenizer

_DEFAULTS = {
    "vocab_size": 25600,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 2048,
    "layernorm_epsilon": 1e-12,
}
# The plain model ignores these.
_DISTRIBUTED_DEFAULTS = {
    "ffn_hidden_size": None,
    "kv_channels": None,
    "bias_gelu_fusion": True,
    "apply_query_key_layer_scaling": True,
    "fp32_residual_connection": False,
    "apply_residual_connection_post_layernorm": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
}
_EXPORTED = (  # keys of config.json that are Megatron's arguments too
    *("hidden_size", "ffn_hidden_size", "num_attention_heads", "max_position_embeddings"),
    *("layernorm_epsilon", "bias_gelu_fusion", "apply_query_key_layer_scaling", "fp16", "bf16"),
    *("fp32_residual_connection", "hidden_dropout", "attention_dropout"),
)
_GENERATION_DEFAULTS = {"tokens_to_generate": 100, "top_p": 0.9}
# The other keys of ModelScope's GPT3Config reach no arithmetic: its models never read hidden_act,
# intermediate_size or type_vocab_size, and the rest choose kernels, precision and initialisation.
_JIEBA, _NO_JIEBA = "text-gen-jieba-tokenizer", "text-gen-tokenizer"


def _config(settings: Mapping[str, Any], distributed: bool) -> GPT3Config:
    known = _DEFAULTS | _DISTRIBUTED_DEFAULTS if distributed else _DEFAULTS
    args = {name: settings.get(name, default) for name, default in known.items()}
    args = {"bias_gelu_fusion": False, "num_layers": args["num_hidden_layers"]} | args
    return config_from_args(args, args["vocab_size"], legacy=True)


def describe_modelscope(folder: Path) -> GPT3Config:
    """The model, from its settings files alone."""
    settings = read_json(folder / "config.json")
    distributed = "megatron" in read_json(folder / "configuration.json", optional=True)
    config = _config(settings, distributed)
    size = settings.get("unpadded_vocab_size", config.vocab_size)
    return dataclasses.replace(config, vocab_size=size, dtype=stored_dtype(settings))


def read_modelscope(folder: Path) -> Checkpoint:
    settings = read_json(folder / "config.json")
    pipeline = read_json(folder / "configuration.json", optional=True)
    distributed = "megatron" in pipeline or rank_file(folder / "model", 0).exists()
    config = _config(settings, distributed)
    ranks = _read_ranks(folder, config) if distributed else [_read_plain(folder)]
    naming = legacy_naming(ranks[0], len(ranks), "grouped" if distributed else "stacked")
    rows = max(naming.stored_vocabulary(ranks, folder), config.vocab_size)
    padded = dataclasses.replace(config, vocab_size=rows)
    jieba = distributed and pipeline.get("preprocessor", {}).get("type") != _NO_JIEBA
    kind, found = "jieba" if jieba else None, has_tokenizer(folder)
    generation = read_json(folder / "generation_config.json", optional=True)
    # ModelScope's decoding cuts the text at <sep>, which ends tuned answers.
    sep = load_tokenizer(folder).token_id("<sep>") if jieba and found else None
    fields = generation_fields(generation or _generation(settings, sep), config.vocab_size)
    if not (generation and "unpadded_vocab_size" in settings):  # an export's file says it all
        # config.json and ModelScope's defaults fill the gaps, outside a job's fingerprint.
        given = {name: value for name, value in generation.items() if value is not None}
        own = _generation(_GENERATION_DEFAULTS | settings, sep)
        fields = generation_fields(own | given, config.vocab_size) | {"fingerprinted": fields}
    checkpoint = Checkpoint(
        format="modelscope",
        saved_layout=f"distributed, tp {len(ranks)}" if distributed else "plain",
        config=padded,
        tensors=naming.unpack(padded, naming.join_ranks(padded, ranks, folder), folder),
        tokenizer=functools.partial(load_tokenizer, folder, kind) if found else None,
        tokenizer_kind=kind,
        **fields,
    )
    return resized(checkpoint, settings.get("unpadded_vocab_size", config.vocab_size))


def _read_ranks(folder: Path, config: GPT3Config) -> list[State]:
    def read(rank: int) -> dict[str, Stored]:
        saved = read_torch(rank_file(folder / "model", rank))
        return tensors_in(saved.get("module", saved))

    # The settings do not reliably say how many files there are, but a shard's size does.
    first = read(0)
    shards = (t.shape[0] for name, t in first.items() if name.endswith("dense_h_to_4h.weight"))
    count = config.ffn_hidden_size // next(shards, config.ffn_hidden_size)
    return [first, *map(read, range(1, count))]


def _read_plain(folder: Path) -> State:
    saved = read_torch(folder / "pytorch_model.bin")
    state = tensors_in(saved.get("state_dict", saved))
    return {name.removeprefix("model."): tensor for name, tensor in state.items()}


def _generation(settings: Mapping[str, Any], sep: int | None) -> dict[str, Any]:
    """In the terms of generation_config.json. A filter of 0 is off."""
    ends = [end for end in (settings.get("eod_id", 1), sep) if end is not None]
    return {
        "eos_token_id": list(dict.fromkeys(ends)),
        "max_new_tokens": settings.get("tokens_to_generate"),
        "temperature": settings.get("temperature"),
        "top_k": settings.get("top_k") or None,
        "top_p": settings.get("top_p") or None,
    }


def to_modelscope(checkpoint: Checkpoint, tp: int) -> Target:
    config, options = checkpoint.config, checkpoint.generation
    greedy = options.get("temperature") == 0
    top_k = 1 if greedy else options.get("top_k", 0)
    ends, _ = checkpoint.ends_and_begin()
    args = args_from_config(config)
    settings = {
        "model_type": "gpt3",
        **{name: args[name] for name in _EXPORTED},
        "vocab_size": config.vocab_size,
        "unpadded_vocab_size": config.vocab_size,
        "num_hidden_layers": config.num_layers,
        "apply_residual_connection_post_layernorm": config.post_layernorm_residual,
        "eod_id": ends[0] if ends else None,
        "tokens_to_generate": options.get("max_new_tokens", 100),
        "temperature": options.get("temperature") or 1.0,
        "top_k": top_k,
        "top_p": 0.0 if top_k else options.get("top_p", 0.0),  # ModelScope allows one filter
    }
    checkpoint = conformed(checkpoint, _config(settings, distributed=True), "ModelScope GPT-3")
    settings["vocab_size"] = rows = -(-config.vocab_size // tp) * tp
    checkpoint = resized(checkpoint, rows)
    ranks = legacy_naming(ranks=tp).cut_ranks(checkpoint.config, checkpoint.tensors)
    jieba = isinstance(checkpoint.load_tokenizer(), JiebaTokenizer)
    sizes = ("world_size", "tensor_model_parallel_size", "checkpoint_tensor_model_parallel_size")
    pipeline = {
        "framework": "pytorch",
        "task": "text-generation",
        "model": {"type": "gpt3"},
        "pipeline": {"type": "gpt3-generation"},
        "preprocessor": {"type": _JIEBA if jieba else _NO_JIEBA},
        "megatron": dict.fromkeys(sizes, tp),
    }

    def save(folder: Path) -> None:
        write_json(folder / "config.json", settings)
        write_json(folder / "configuration.json", pipeline)
        for rank, state in enumerate(ranks):
            write_torch(rank_file(folder / "model", rank), {"module": state})

    return Target(ranks, save)
