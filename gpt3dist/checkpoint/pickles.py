"""Unpickling that imports and calls nothing that the file names."""

import io
import mmap
import pickle
import pickletools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# torch's dtypes that NumPy, with ml_dtypes, knows by the same name.
_DTYPES = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool"),
    *(f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")),
}
_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "UntypedStorage": "uint8",
}


class TorchDtype(NamedTuple):
    """Stands in for a torch.dtype. A NumPy dtype cannot: a pickle could change its state."""

    name: str

    def __repr__(self) -> str:
        return f"torch.{self.name}"


def numpy_dtype(pickled: Any) -> np.dtype:
    if not isinstance(pickled, TorchDtype):
        raise pickle.UnpicklingError("a tensor has an unknown number type")
    return np.dtype(pickled.name)


class Storage(NamedTuple):
    key: str
    dtype: TorchDtype
    length: int  # elements


class TensorPlace(NamedTuple):
    """Where a pickled tensor's values are: a strided view of a storage."""

    storage: Storage
    dtype: TorchDtype
    offset: int  # elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Inert:
    """Stands in for any class or function of a pickle, and only records what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """The items of a dict subclass are dropped, and below those of a list subclass."""

    def extend(self, items: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.arguments or ''}"


class _Dict(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        """A state_dict carries module versions as attributes."""


def attributes(instance: Any) -> dict[str, Any]:
    """Those of a pickled object, such as Megatron's `args`."""
    state = instance.state if isinstance(instance, Inert) else instance
    if not isinstance(state, dict):
        raise ValueError(f"expected an object with attributes, found {type(instance).__name__}")
    return state


def _sizes(*numbers: Any) -> tuple[int, ...]:
    if not all(type(number) is int and 0 <= number < 1 << 63 for number in numbers):
        raise pickle.UnpicklingError("a tensor's offset, shape or strides are not sizes")
    return numbers


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any = None) -> TensorPlace:
    if not isinstance(storage, Storage) or not isinstance(dtype, TorchDtype | None):
        raise pickle.UnpicklingError("a tensor has no storage, or an unknown number type")
    (offset,) = _sizes(offset)
    return TensorPlace(storage, dtype or storage.dtype, offset, _sizes(*shape), _sizes(*strides))


def _parameter(tensor: Any, *_: Any) -> TensorPlace | None:
    return tensor if isinstance(tensor, TensorPlace) else None


# What takes the place of the functions that rebuild tensors. None of them can return a deeply
# nested tuple, which `_pickle_end` relies on.
_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): _Dict,
    ("torch", "Size"): lambda sizes=(): _sizes(*sizes),
    ("torch._utils", "_rebuild_tensor"): lambda *given: _tensor(*given[:4]),
    ("torch._utils", "_rebuild_tensor_v2"): lambda *given: _tensor(*given[:4]),
    ("torch._utils", "_rebuild_tensor_v3"): lambda *given: _tensor(*given[:4], *given[6:7]),
    ("torch._utils", "_rebuild_parameter"): _parameter,
    ("torch._utils", "_rebuild_parameter_with_state"): _parameter,
    # A tensor with attributes; `build` can only be something that this unpickler handed out.
    ("torch._tensor", "_rebuild_from_type_v2"): lambda build, _, given, __: build(*given),
}

_MOST_NESTED = 10_000  # tuples within one tuple; hashing takes C stack for each level
_LENGTH_SIZES = {  # bytes that hold the length of an opcode's argument
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# Opcodes that change the object below their operands and leave it on the stack.
_IN_PLACE = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD", "READONLY_BUFFER")


def _describe(op: Any) -> tuple[str, int, int | None, int]:
    """An opcode's name, argument size (or a negative code of pickletools), pops and pushes.

    It pops None if it pops up to the last mark.
    """
    kept = op.name in _IN_PLACE
    pops = None if pickletools.markobject in op.stack_before else len(op.stack_before) - kept
    return op.name, op.arg.n if op.arg else 0, pops, len(op.stack_after) - kept


_OPCODES = {ord(op.code): _describe(op) for op in pickletools.opcodes}
_PUTS, _GETS = ({f"{width}{verb}" for width in ("", "BIN", "LONG_BIN")} for verb in ("PUT", "GET"))
_TUPLES = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"}


def _pickle_end(data: bytes | mmap.mmap, start: int) -> int:
    """Where the pickle that begins at `start` ends. Refuses what would crash CPython's unpickler.

    That allocates whatever a length or a memo index asks for, so one damaged byte can cost 64 GB,
    and it overflows the C stack when it hashes a deeply nested tuple. This pass follows the
    opcodes as `pickletools.genops` does, but decodes no values, which is several times faster.
    """
    position = start
    stack: list[int] = []  # for each object of the unpickler's stack, the tuples nested in it
    marks: list[int] = []
    memo: dict[int, int] = {}
    try:
        while (op := _OPCODES[data[position]])[0] != "STOP":
            (name, size, pops, pushes), position = op, position + 1
            if size == pickletools.UP_TO_NEWLINE:
                end = position
                for _ in range(1 + (name in ("GLOBAL", "INST"))):
                    end = data.find(b"\n", end) + 1 or len(data)
                size = end - position
            elif size < 0:
                size = _LENGTH_SIZES[size]
                size += int.from_bytes(data[position : position + size], "little")
            if name in _PUTS or name in _GETS:
                text = data[position : position + size]
                index = int(text) if name in ("PUT", "GET") else int.from_bytes(text, "little")
                if size > 1 and index > position - start:
                    raise pickle.UnpicklingError(f"memo index {index} is out of range")
                if name in _PUTS:
                    memo[index] = stack[-1]
                else:
                    stack.append(memo.get(index, 0))
            elif name == "MEMOIZE":
                memo[len(memo)] = stack[-1]
            elif name == "MARK":
                marks.append(len(stack))
            elif pops == 0:
                stack += [0] * pushes
            elif name == "POP" and marks[-1:] == [len(stack)]:
                marks.pop()
            else:
                first = marks.pop() if pops is None else len(stack) - pops
                nested = sum(stack[first:]) + 1 if name in _TUPLES or name == "DUP" else 0
                if nested > _MOST_NESTED:
                    raise pickle.UnpicklingError("a tuple is nested too deeply")
                stack[first:] = [nested] * pushes
            position += size
    except KeyError:
        raise pickle.UnpicklingError(f"byte {position} is not a pickle opcode") from None
    except (IndexError, OverflowError):
        raise EOFError("its pickle is cut short") from None
    return position + 1


class InertUnpickler(pickle.Unpickler):
    """Unlike `torch.load`, it maps old files and parts of files, and needs no list of classes."""

    def __init__(self, data: bytes | mmap.mmap, start: int = 0) -> None:
        self.end = _pickle_end(data, start)
        super().__init__(io.BytesIO(data[start : self.end]), encoding="latin-1")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is handed, so that is immutable or new.
        if builder := _BUILDERS.get((module, name)):
            return lambda *arguments: builder(*arguments)
        if module in ("torch", "torch.storage") and _STORAGE_DTYPES.get(name, name) in _DTYPES:
            return TorchDtype(_STORAGE_DTYPES.get(name, name))
        return type(f"{module}.{name}", (Inert,), {})

    def persistent_load(self, pid: Any) -> Storage:
        _, dtype, key, _, length, *view = pid
        plain = isinstance(dtype, TorchDtype) and isinstance(key, str | int) and not any(view)
        if not plain or type(length) is not int or length < 0:
            raise pickle.UnpicklingError("a storage is not described as torch.save does it")
        return self.storages.setdefault(str(key), Storage(str(key), dtype, length))
