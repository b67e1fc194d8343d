"""Files of `torch.save`, read without torch and with their tensors left on disk.

Such a file is a pickle and the storages that its tensors are strided views of: as members of an
uncompressed zip archive, or before torch 1.6 one after the other.
"""

import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from gpt3dist.checkpoint.files import HeldFile, fill, hold, mapped, spanned
from gpt3dist.checkpoint.lazy import Lazy, Stored
from gpt3dist.checkpoint.pickles import InertUnpickler, TensorPlace, attributes, numpy_dtype

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<4s22xHH")  # signature; lengths of the name and the extra field
_DEEPEST = 32  # nested dicts around a tensor
_MOST_ENTRIES = 1 << 20  # of a state dict

Extents = dict[str, tuple[int, int]]  # first byte and byte count of each storage


def read_torch(path: Path | HeldFile, start: int = 0, length: int | None = None) -> Any:
    """The saved object, with lazy tensors and inert stand-ins for instances of any class.

    `start` and `length` select a saved object inside a larger file.
    """
    file = path if isinstance(path, HeldFile) else hold(path)
    file.require_bytes(start + (length or 1))
    with file.parsing():
        with file.descriptor() as descriptor:
            content, extents = _parse(descriptor, start, length)

        def tensor(place: TensorPlace) -> Lazy:
            (first, count), dtype = extents[place.storage.key], numpy_dtype(place.dtype)
            end = (place.offset + spanned(place.shape, place.strides)) * dtype.itemsize
            if end > count:
                raise ValueError("a tensor lies outside its storage")
            offset = start + first + place.offset * dtype.itemsize
            return mapped(file, offset, dtype, place.shape, place.strides)

        return _replace(content, TensorPlace, tensor)


def tensors_in(tree: Any) -> dict[str, Stored]:
    """The tensors of nested dicts, under their dotted paths."""
    found: dict[str, Stored] = {}
    entries = 0  # dicts that share their items can spell far more paths than the file has bytes

    def visit(node: dict[Any, Any], prefix: str, depth: int) -> None:
        nonlocal entries
        entries += len(node)
        if entries > _MOST_ENTRIES or depth > _DEEPEST:
            raise ValueError("its state dict is too large or too deeply nested")
        for key, value in node.items():
            if isinstance(value, Lazy):
                found[f"{prefix}{key}"] = value
            elif isinstance(value, dict):
                visit(value, f"{prefix}{key}.", depth + 1)

    visit(attributes(tree), "", 0)
    return found


def write_torch(path: Path, content: Mapping[str, Any]) -> None:
    """`torch.save` lays the file out around untouched memory; the values are then streamed in."""
    import torch  # only writing needs it

    sources: list[Stored] = []

    def placeholder(tensor: Stored) -> torch.Tensor:
        sources.append(tensor)
        pages = mmap.mmap(-1, math.prod(tensor.shape) * tensor.dtype.itemsize)
        return torch.frombuffer(pages, dtype=getattr(torch, tensor.dtype.name)).view(tensor.shape)

    path.parent.mkdir(parents=True, exist_ok=True)
    # Given a path, torch loses the cause of a failed write. Given a file, it chains it.
    with path.open("w+b") as file, torch.serialization.skip_data():
        try:
            torch.save(_replace(content, Lazy | np.ndarray, placeholder), file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        file.flush()
        saved, extents = _parse(file.fileno(), 0, None)
    offsets: list[int] = []
    _replace(saved, TensorPlace, lambda place: offsets.append(extents[place.storage.key][0]))
    fill(path, zip(offsets, sources, strict=True))


def _replace(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested dicts with `change` applied to each value of type `kind`."""
    copies: dict[int, dict[Any, Any]] = {}  # a dict that occurs twice is visited once

    def visit(node: Any) -> Any:
        if isinstance(node, kind):
            return change(node)
        if not isinstance(node, dict):
            return node
        if id(node) not in copies:
            copies[id(node)] = {key: visit(value) for key, value in node.items()}
        return copies[id(node)]

    return visit(tree)


def _parse(descriptor: int, start: int, length: int | None) -> tuple[Any, Extents]:
    # zipfile finds an archive by its end, so it is shown the file only up to there.
    lead = start % mmap.ALLOCATIONGRANULARITY
    size = lead + length if length else 0
    with _Window(descriptor, size, access=mmap.ACCESS_READ, offset=start - lead) as window:
        parse = _parse_zip if window[lead : lead + 2] == b"PK" else _parse_legacy
        return parse(window, lead)


class _Window(mmap.mmap):
    def seekable(self) -> bool:  # zipfile asks, and mmap answers only from Python 3.13
        return True


def _parse_zip(window: mmap.mmap, lead: int) -> tuple[Any, Extents]:
    extents, checksums = {}, {}
    with zipfile.ZipFile(cast(IO[bytes], window)) as archive:
        for info in archive.infolist():
            if info.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it was recompressed")
            signature, name_size, extra_size = _ZIP_HEADER.unpack_from(window, info.header_offset)
            if info.header_offset < lead or signature != b"PK\x03\x04":
                raise ValueError(f"{info.filename} is not where the directory says")
            first = info.header_offset + _ZIP_HEADER.size + name_size + extra_size
            if first + info.file_size > len(window):
                raise EOFError(f"{info.filename} is cut short")
            name = info.filename.partition("/")[2].removeprefix("data/")
            extents[name], checksums[name] = (first - lead, info.file_size), info.CRC

    def record(name: str) -> bytes:
        first, count = extents[name]
        data = window[lead + first : lead + first + count]
        if checksums[name] not in (0, zlib.crc32(data)):  # 0: torch was told to write none
            raise ValueError(f"{name} fails its checksum")
        return data

    if "byteorder" in extents and record("byteorder") != b"little":
        raise ValueError("it is big-endian")
    return InertUnpickler(record("data.pkl")).load(), extents


def _parse_legacy(window: mmap.mmap, lead: int) -> tuple[Any, Extents]:
    """Before torch 1.6: five pickles, then each storage behind its 8-byte length."""
    magic = InertUnpickler(window[lead : lead + 64])
    if magic.load() != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    protocol = InertUnpickler(window, lead + magic.end)
    system = InertUnpickler(window, protocol.end)
    body = InertUnpickler(window, system.end)
    keys = InertUnpickler(window, body.end)
    content, extents, position = body.load(), {}, keys.end
    for storage in (body.storages[key] for key in keys.load()):
        if int.from_bytes(window[position : position + 8], "little") != storage.length:
            raise EOFError(f"storage {storage.key} is not at byte {position:,}")
        count = storage.length * numpy_dtype(storage.dtype).itemsize
        extents[storage.key] = (position + 8 - lead, count)
        position += 8 + count
    if position > len(window):
        raise EOFError(f"it needs {position:,} bytes")
    return content, extents
