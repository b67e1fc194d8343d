"""Writing a checkpoint in another format."""

import dataclasses
import logging
from pathlib import Path

import torch
from torch import Tensor

from gpt3dist.arguments import DTYPES, QUANTIZATIONS, StrPath, integer, one_of
from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.files import write_json
from gpt3dist.checkpoint.generation_settings import generation_config
from gpt3dist.checkpoint.hf_export import to_hf
from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.locate import Revision
from gpt3dist.checkpoint.megatron_export import to_megatron
from gpt3dist.checkpoint.modelscope import to_modelscope
from gpt3dist.checkpoint.naming import check_names, checked
from gpt3dist.checkpoint.opening import open_checkpoint
from gpt3dist.checkpoint.quantized import dequantized, quantized
from gpt3dist.checkpoint.record import Checkpoint
from gpt3dist.checkpoint.rounding import is_finer_than, rounded
from gpt3dist.checkpoint.target import Target
from gpt3dist.checkpoint.writing import new_folder, require_new_folder
from gpt3dist.errors import CheckpointError
from gpt3dist.model.layout import canonical_tensors
from gpt3dist.text import Tokenizer

log = logging.getLogger("gpt3dist")

_TARGETS = {"hf": to_hf, "megatron": to_megatron, "modelscope": to_modelscope}


def convert(
    model: StrPath,
    out: StrPath,
    *,
    to: str = "hf",
    tp: int = 1,
    lora: StrPath | None = None,
    tokenizer: StrPath | Tokenizer | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    revision: Revision = None,
) -> None:
    """Opens `model`, merges `lora` into it and exports it."""
    _check_options(to, tp, dtype, quantize)  # these two before a download
    require_new_folder(Path(out).expanduser())
    checkpoint = open_checkpoint(model, tokenizer=tokenizer, lora=lora, revision=revision)
    export(checkpoint, out, to=to, tp=tp, dtype=dtype, quantize=quantize)


def export(
    checkpoint: Checkpoint,
    out: StrPath,
    *,
    to: str = "hf",
    tp: int = 1,
    dtype: str | None = None,
    quantize: str | None = None,
) -> None:
    """Writes the folder `out`, which must be new or empty, completely or not at all."""
    target = _target(checkpoint, to, tp, dtype, quantize)
    try:
        with new_folder(Path(out).expanduser()) as folder:
            if tokenizer := checkpoint.load_tokenizer():
                tokenizer.save(folder)
            write_json(folder / "generation_config.json", generation_config(checkpoint))
            target.save(folder)
            checkpoint.files.check()
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error.strerror or error}") from error


def state_dict(
    checkpoint: Checkpoint, to: str = "hf", *, tp: int = 1, rank: int = 0, dtype: str | None = None
) -> dict[str, Tensor]:
    """Copies of one rank's tensors, as the `load_state_dict` of that format's model takes them."""
    ranks = _target(checkpoint, to, tp, dtype, None).ranks
    if rank not in range(tp):
        raise ValueError(f"rank must be from 0 to {tp - 1}, not {rank!r}")
    copies = {
        id(tensor): lazy.whole(tensor).detach().clone(memory_format=torch.contiguous_format)
        for tensor in ranks[rank].values()
    }
    checkpoint.files.check()
    return {name: copies[id(tensor)] for name, tensor in ranks[rank].items()}


def _check_options(to: str, tp: int, dtype: str | None, quantize: str | None) -> None:
    one_of("to", to, _TARGETS)
    one_of("dtype", "auto" if dtype is None else dtype, DTYPES)
    one_of("quantize", quantize, QUANTIZATIONS)
    integer(1).check("tp", tp)
    if quantize and to != "hf":
        raise ValueError(f"quantize='int8' needs to='hf'; the {to} format holds only floats")


def _target(
    checkpoint: Checkpoint, to: str, tp: int, dtype: str | None, quantize: str | None
) -> Target:
    _check_options(to, tp, dtype, quantize)
    config, tensors = checkpoint.config, dict(checkpoint.tensors)
    specs = canonical_tensors(config)
    check_names(specs, [name for name in tensors if not name.endswith("_scale")], "the model")
    if dtype in (None, "auto") and not quantize and _has_fine_adapter(checkpoint):
        log.warning(
            "writing float32, since the adapter's updates are smaller than the steps of %s; "
            "give that dtype to have them rounded stochastically",
            config.dtype,
        )
        dtype = "float32"
    recast = dtype not in (None, "auto")
    config = dataclasses.replace(config, dtype=dtype) if recast else config  # type: ignore[arg-type]
    floats = getattr(torch, config.dtype)
    if to != "hf":
        tensors = dequantized(tensors, floats)
    for name, spec in specs.items():
        tensor = checked(name, tensors[name], spec.shape, "the model")
        if tensor.dtype == torch.int8:
            continue
        if quantize and name.startswith("layers.") and len(spec.shape) == 2:
            tensors |= quantized(name, tensor)
        elif name in checkpoint.computed:
            tensors[name] = _cast(name, rounded(name, tensor, floats), floats)
        elif recast:
            tensors[name] = _cast(name, tensor, floats)
    return _TARGETS[to](dataclasses.replace(checkpoint, config=config, tensors=tensors), int(tp))


def _has_fine_adapter(checkpoint: Checkpoint) -> bool:
    stored = getattr(torch, checkpoint.config.dtype)
    merged = checkpoint.computed if checkpoint.adapted else ()
    return any(is_finer_than(checkpoint.tensors[name], stored) for name in merged)


def _cast(name: str, tensor: Stored, dtype: torch.dtype) -> Stored:
    def within_range(values: Tensor) -> Tensor:
        if (values := values.to(dtype)).isinf().any():
            raise CheckpointError(f"{name} has values too large for float16; use bfloat16")
        return values

    if dtype == torch.float16:
        return lazy.elementwise(tensor, within_range, dtype)
    return lazy.cast(tensor, dtype)
