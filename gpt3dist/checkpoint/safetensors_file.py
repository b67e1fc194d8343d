"""The safetensors container. Its library neither tells offsets nor writes a tensor at a time."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import torch

from gpt3dist.checkpoint.files import damaged, dense_strides, mapped, require_bytes
from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.writing import fill
from gpt3dist.errors import CheckpointError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LONGEST_HEADER = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> dict[str, Stored]:
    require_bytes(path, 8)
    tensors: dict[str, Stored] = {}
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > _LONGEST_HEADER:
                raise ValueError("it has no safetensors header")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        end = 0
        for name, entry in header.items():
            (first, last), shape = entry["data_offsets"], entry["shape"]
            dtype = _DTYPES[entry["dtype"]]
            if min(first, *shape, 0) < 0 or last - first != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the bytes of {name} do not match its shape")
            tensors[name] = mapped(path, 8 + length + first, dtype, shape, dense_strides(shape))
            end = max(end, last)
    except KeyError as error:
        raise CheckpointError(f"{path} has an unsupported entry or number type: {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(path, error) from error
    require_bytes(path, 8 + length + end)
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, Stored]) -> None:
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    places, end = [], 0
    # The widest types go first, which aligns every tensor.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        start, end = end, end + math.prod(tensor.shape) * tensor.dtype.itemsize
        shape = list(tensor.shape)
        header[name] = {"dtype": codes[tensor.dtype], "shape": shape, "data_offsets": [start, end]}
        places.append((start, tensor))
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    fill(path, [(8 + len(text) + start, tensor) for start, tensor in places])
