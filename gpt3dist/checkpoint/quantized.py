"""W8A8 checkpoints: compressed-tensors and SmoothQuant."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.lazy import Index, Lazy, Stored
from gpt3dist.checkpoint.naming import Entry
from gpt3dist.errors import CheckpointError, unsupported


def check_scheme(scheme: Mapping[str, Any]) -> None:
    """Refuses a `quantization_config` other than symmetric int8 weights."""
    method = scheme.get("quant_method")
    if method in (None, "smoothquant"):
        return
    if method != "compressed-tensors":
        raise unsupported("quantization_config.quant_method", method)
    for name in ("kv_cache_scheme", "transform_config"):
        if scheme.get(name):
            raise unsupported(f"quantization_config.{name}", scheme[name])
    allowed: dict[str, tuple[object, ...]] = {
        "num_bits": (8,),
        "type": ("int",),
        "symmetric": (True,),
        "strategy": ("channel", "tensor"),
    }
    for group in (scheme.get("config_groups") or {}).values():
        layout = group.get("format") or scheme.get("format")
        if layout not in ("int-quantized", "naive-quantized"):
            raise unsupported("quantization_config.format", layout)
        for name, value in (group.get("weights") or {}).items():
            if name in allowed and value not in allowed[name]:
                raise unsupported(f"quantization_config weights.{name}", value)
        for side in ("input_activations", "output_activations"):
            if (bits := (group.get(side) or {}).get("num_bits", 8)) != 8:
                raise unsupported(f"quantization_config {side}.num_bits", bits)


def pop_scales(entries: Mapping[str, Entry], stored: dict[str, Stored]) -> dict[str, Stored]:
    """Takes the scales of int8 weights out of `stored`, as canonical `weight_scale` tensors.

    Activations get their scales as they are computed, so stored ones are dropped.
    """
    scales: dict[str, Stored] = {}
    for name, entry in entries.items():
        if name not in stored or stored[name].dtype != torch.int8:
            continue
        module, outputs = name.removesuffix(".weight"), sum(entry.rows)
        found = [key for key in (f"{name}_scale", f"{module}.dequant_scale") if key in stored]
        if not found:
            raise CheckpointError(f"{name} is int8, but {name}_scale is missing")
        scale = stored.pop(found[0])
        if tuple(scale.shape) not in ((), (1,), (1, 1), (outputs,), (outputs, 1)):
            raise CheckpointError(
                f"{found[0]} has shape {list(scale.shape)}; expected [{outputs}, 1] or one value"
            )
        divisor = stored.pop(f"{module}.quant_scale", None)
        for key in ("input_scale", "input_zero_point", "output_scale", "output_zero_point"):
            stored.pop(f"{module}.{key}", None)
        zero = stored.pop(f"{name}_zero_point", None)
        if zero is not None and lazy.whole(zero).any():
            raise unsupported(f"{name}_zero_point", "non-zero")
        rows = lazy.split(_per_output(scale, divisor, outputs), entry.rows)
        scales.update(zip((f"{part}_scale" for part in entry.parts), rows, strict=True))
    return scales


def _per_output(scale: Stored, divisor: Stored | None, outputs: int) -> Lazy:
    def read(index: Index) -> Tensor:
        values = lazy.whole(scale).float().flatten()
        if divisor is not None:  # SmoothQuant folded the activations' scale into this one
            values = values / lazy.whole(divisor).float().flatten()
        return values.expand(outputs)[index].contiguous()

    return Lazy((outputs,), torch.float32, read)


def dequantized(tensors: Mapping[str, Stored], dtype: torch.dtype) -> dict[str, Stored]:
    def floats(values: Stored, scale: Stored) -> Lazy:
        def read(index: Index) -> Tensor:
            return (values[index] * scale[index[:1]][:, None]).to(dtype)

        return Lazy(tuple(values.shape), dtype, read)

    return {
        name: floats(tensor, tensors[f"{name}_scale"]) if tensor.dtype == torch.int8 else tensor
        for name, tensor in tensors.items()
        if not name.endswith("_scale")
    }


def quantized(name: str, weight: Stored) -> dict[str, Stored]:
    """`weight` as int8 with a scale for each output."""

    @functools.cache
    def scale() -> Tensor:
        peaks = [weight[rows].abs().amax(1).float() for rows in lazy.row_blocks(weight)]
        return (torch.cat(peaks) / 127).clamp_min(1e-12)

    def read(index: Index) -> Tensor:
        return (weight[index].float() / scale()[index[0], None]).round().to(torch.int8)

    return {
        name: Lazy(tuple(weight.shape), torch.int8, read),
        f"{name}_scale": Lazy((weight.shape[0],), torch.float32, lambda index: scale()[index]),
    }


def scale_column(scale: Stored) -> Lazy:
    """[out] as the [out, 1] that compressed-tensors stores."""
    return Lazy((scale.shape[0], 1), scale.dtype, lambda index: scale[index[:1]][:, None])


def w8a8_scheme(layer_class: str, ignore: list[str]) -> dict[str, Any]:
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": [layer_class],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }
