"""The safetensors container. Its library neither tells offsets nor writes a tensor at a time."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpt3dist.checkpoint.files import damaged, dense_strides, fill, mapped, require_bytes
from gpt3dist.checkpoint.lazy import Stored
from gpt3dist.checkpoint.versions import HeldFile, hold
from gpt3dist.errors import CheckpointError

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (64, 32, 16)},
    **{f"I{bits}": f"int{bits}" for bits in (64, 32, 16, 8)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "U8": "uint8",
    "BOOL": "bool",
}
_LONGEST_HEADER = 100_000_000  # the format's own limit
_MOST_DIMENSIONS = 32


def read_safetensors(path: Path) -> dict[str, Stored]:
    file = hold(path)
    require_bytes(file, 8)
    try:
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if length > _LONGEST_HEADER:
                raise ValueError("it has no safetensors header")
            text = stream.read(min(length, file.size))
        header = json.loads(text.decode(), object_pairs_hook=_without_repeats)
        if not isinstance(header, dict):
            raise ValueError("its header is not a JSON object")
        header.pop("__metadata__", None)
        entries = sorted((_entry(file, *item) for item in header.items()), key=lambda e: e[:2])
        end = 0
        for entry in entries:  # the format allows neither overlaps nor holes
            if entry.first != end:
                raise ValueError(f"{entry.name} does not start where the tensor before it ends")
            end = entry.last
    except CheckpointError:
        raise
    except RecursionError:
        raise damaged(file, "its header is nested too deeply") from None
    except ValueError as error:
        raise damaged(file, error) from error
    require_bytes(file, 8 + length + end)
    if extra := file.size - (8 + length + end):
        raise damaged(file, f"{extra:,} bytes belong to no tensor")
    return {
        name: mapped(file, 8 + length + first, dtype, shape, dense_strides(shape))
        for first, _, name, dtype, shape in entries
    }


class _Entry(NamedTuple):
    first: int  # bytes from the end of the header
    last: int
    name: str
    dtype: np.dtype
    shape: list[int]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError("its header repeats a name")
    return content


def _entry(file: HeldFile, name: str, entry: Any) -> _Entry:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [first, last]}:
            sizes = [first, last, *shape]
        case _:
            raise ValueError(f"{name} lacks a dtype, a shape or two offsets")
    if len(shape) > _MOST_DIMENSIONS or any(type(n) is not int or n < 0 for n in sizes):
        raise ValueError(f"{name} has an impossible shape or offset")
    if code not in _DTYPES:
        raise CheckpointError(f"{name} in {file} has the unsupported number type {code!r}")
    dtype = np.dtype(_DTYPES[code])
    too_large = math.prod(filter(None, shape)) >= 1 << 60  # even an empty tensor has strides
    if too_large or last - first != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the bytes of {name} do not match its shape")
    return _Entry(first, last, name, dtype, shape)


def write_safetensors(path: Path, tensors: Mapping[str, Stored]) -> None:
    codes = {np.dtype(name): code for code, name in _DTYPES.items()}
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
