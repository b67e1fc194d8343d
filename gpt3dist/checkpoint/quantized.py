"""W8A8 checkpoints: compressed-tensors and SmoothQuant."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpt3dist.checkpoint import lazy
from gpt3dist.checkpoint.lazy import FLOAT32, Index, Lazy, Parameter, Stored
from gpt3dist.errors import CheckpointError, unsupported
from gpt3dist.ops.weight import Weight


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


def pop_scales(name: str, outputs: int, stored: dict[str, Stored]) -> Lazy:
    """Takes the scales of the int8 matrix `name` out of `stored`, as [outputs, 1] in fp32.

    Activations get their scales as they are computed, so stored ones are dropped.
    """
    module = name.removesuffix(".weight")
    found = [key for key in (f"{name}_scale", f"{module}.dequant_scale") if key in stored]
    if not found:
        raise CheckpointError(f"{name} is int8, but {name}_scale is missing")
    scale, divisor = stored.pop(found[0]), stored.pop(f"{module}.quant_scale", None)
    if scale.shape not in ((), (1,), (1, 1), (outputs,), (outputs, 1)):
        raise CheckpointError(
            f"{found[0]} has shape {list(scale.shape)}; expected [{outputs}, 1] or one value"
        )
    for key in ("input_scale", "input_zero_point", "output_scale", "output_zero_point"):
        stored.pop(f"{module}.{key}", None)
    zero = stored.pop(f"{name}_zero_point", None)
    if zero is not None and lazy.whole(zero).any():
        raise unsupported(f"{name}_zero_point", "non-zero")

    def read(index: Index) -> np.ndarray:
        column = lazy.whole(scale).astype(FLOAT32).reshape(-1, 1)
        if divisor is not None:  # SmoothQuant folded the activations' scale into this one
            column = column / lazy.whole(divisor).astype(FLOAT32).reshape(-1, 1)
        return np.broadcast_to(column, (outputs, 1))[index].copy()

    return Lazy((outputs, 1), FLOAT32, read)


def dequantized(tensor: Parameter, dtype: np.dtype) -> Stored:
    """A quantized weight as floats of `dtype`. Any other tensor is returned as it is."""
    if not isinstance(tensor, Weight):
        return tensor
    return lazy.cast(Lazy(tensor.shape, FLOAT32, lambda index: tensor[index].dequantize()), dtype)


def quantized(matrix: Stored) -> Weight:
    """`matrix` as symmetric int8, with a scale for each output that maps its peak to 127."""
    floats = lazy.cast(matrix, FLOAT32)

    @functools.cache
    def scales() -> np.ndarray:
        peaks = [np.abs(floats[rows]).max(1, keepdims=True) for rows in lazy.row_blocks(floats)]
        return np.maximum(np.concatenate(peaks) / 127, 1e-12)

    def read(index: Index) -> np.ndarray:
        return np.rint(floats[index] / scales()[index[0]]).astype(np.int8)

    column = Lazy((matrix.shape[0], 1), FLOAT32, lambda index: scales()[index])
    return Weight("int8", Lazy(matrix.shape, np.dtype(np.int8), read), column)


def w8a8_scheme(layer_class: str, ignore: list[str]) -> dict[str, Any]:
    """The `quantization_config` of an export. `ignore` names the layers that stay float."""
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
