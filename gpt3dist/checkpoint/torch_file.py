"""Files of `torch.save`, with their tensors left on disk."""

import io
import math
import mmap
import pickle
import struct
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, cast

import torch

from gpt3dist.checkpoint.files import damaged, mapped, reach, require_bytes
from gpt3dist.checkpoint.lazy import Lazy, Stored
from gpt3dist.checkpoint.pickles import InertUnpickler, TensorPlace, attributes
from gpt3dist.checkpoint.writing import fill

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
PICKLE_FAULTS = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    struct.error,
    EOFError,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    RecursionError,
    MemoryError,  # a damaged length field
)

Extents = dict[str, tuple[int, int]]  # first byte and byte count of each storage


def read_torch(path: Path, start: int = 0, length: int | None = None) -> Any:
    """The saved object, with lazy tensors and inert stand-ins for instances of any class.

    `start` and `length` select a saved object inside a larger file.
    """
    require_bytes(path, start + (length or 1))
    try:
        content, extents = _parse(path, start, length)

        def tensor(place: TensorPlace) -> Lazy:
            (first, count), size = extents[place.storage.key], place.dtype.itemsize
            end = (place.offset + reach(place.shape, place.strides)) * size
            if min((place.offset, *place.shape, *place.strides)) < 0 or end > count:
                raise ValueError("a tensor lies outside its storage")
            offset = start + first + place.offset * size
            return mapped(path, offset, place.dtype, place.shape, place.strides)

        return _replace(content, TensorPlace, tensor)
    except PICKLE_FAULTS as error:
        raise damaged(path, error) from error


def tensors_in(tree: Any, prefix: str = "") -> dict[str, Stored]:
    """The tensors of nested dicts, under their dotted paths."""
    found: dict[str, Stored] = {}
    for key, value in attributes(tree).items():
        if isinstance(value, Lazy | torch.Tensor):
            found[f"{prefix}{key}"] = value
        elif isinstance(value, dict):
            found |= tensors_in(value, f"{prefix}{key}.")
    return found


def write_torch(path: Path, content: Mapping[str, Any]) -> None:
    """`torch.save` lays the file out around untouched memory; the values are then streamed in."""
    sources: list[Stored] = []

    def placeholder(tensor: Stored) -> torch.Tensor:
        sources.append(tensor)
        pages = mmap.mmap(-1, math.prod(tensor.shape) * tensor.dtype.itemsize)
        return torch.frombuffer(pages, dtype=tensor.dtype).view(tuple(tensor.shape))

    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.serialization.skip_data():
        torch.save(_replace(content, Lazy | torch.Tensor, placeholder), path)
    saved, extents = _parse(path, 0, None)
    offsets: list[int] = []
    _replace(saved, TensorPlace, lambda place: offsets.append(extents[place.storage.key][0]))
    fill(path, zip(offsets, sources, strict=True))


def _replace(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {key: _replace(value, kind, change) for key, value in tree.items()}
    return tree


def _parse(path: Path, start: int, length: int | None) -> tuple[Any, Extents]:
    with path.open("rb") as file:
        file.seek(start)
        if file.read(2) != b"PK":
            file.seek(start)
            return _parse_legacy(file, start)
        # zipfile finds an archive by its end, so it is shown the file only up to there.
        lead = start % mmap.ALLOCATIONGRANULARITY
        size = lead + length if length else 0
        with _Window(file.fileno(), size, access=mmap.ACCESS_READ, offset=start - lead) as window:
            return _parse_zip(window, lead)


class _Window(mmap.mmap):
    def seekable(self) -> bool:  # zipfile asks, and mmap answers only from Python 3.13
        return True


def _parse_zip(window: mmap.mmap, lead: int) -> tuple[Any, Extents]:
    extents = {}
    with zipfile.ZipFile(cast(IO[bytes], window)) as archive:
        for info in archive.infolist():
            if info.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it was recompressed")
            header = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(window, info.header_offset))
            if info.header_offset + header + info.file_size > len(window):
                raise EOFError(f"{info.filename} is cut short")
            name = info.filename.partition("/")[2].removeprefix("data/")
            extents[name] = (info.header_offset + header - lead, info.file_size)

    def record(name: str) -> bytes:
        first, count = extents[name]
        return window[lead + first : lead + first + count]

    if "byteorder" in extents and record("byteorder") != b"little":
        raise ValueError("it is big-endian")
    return InertUnpickler(io.BytesIO(record("data.pkl"))).load(), extents


def _parse_legacy(file: IO[bytes], start: int) -> tuple[Any, Extents]:
    """Before torch 1.6: five pickles, then each storage behind its 8-byte length."""
    if InertUnpickler(file).load() != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    for _ in ("protocol", "system"):
        InertUnpickler(file).load()
    unpickler = InertUnpickler(file)
    content, keys = unpickler.load(), InertUnpickler(file).load()
    extents, position = {}, file.tell()
    for storage in (unpickler.storages[key] for key in keys):
        count = storage.length * storage.dtype.itemsize
        extents[storage.key] = (position + 8 - start, count)
        position += 8 + count
    if position > file.seek(0, io.SEEK_END):
        raise EOFError(f"it needs {position:,} bytes")
    return content, extents
