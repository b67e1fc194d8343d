"""Unpickling that imports and calls nothing that the file names."""

import pickle
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import torch

_DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "UntypedStorage": torch.uint8,
}


class Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    length: int  # elements


class TensorPlace(NamedTuple):
    storage: Storage
    dtype: torch.dtype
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


def _tensor(storage: Storage, offset: int, shape: Any, strides: Any, *_: Any) -> TensorPlace:
    return TensorPlace(storage, storage.dtype, offset, tuple(shape), tuple(strides))


_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("collections", "OrderedDict"): _Dict,
    ("torch", "Size"): tuple,
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_tensor_v3"): lambda *given: _tensor(*given)._replace(dtype=given[6]),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
    # A tensor with attributes; `build` can only be something that this unpickler handed out.
    ("torch._tensor", "_rebuild_from_type_v2"): lambda build, _, given, __: build(*given),
}


class InertUnpickler(pickle.Unpickler):
    """Unlike `torch.load`, it maps old files and parts of files, and needs no list of classes."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is handed, so that is immutable or new.
        if builder := _BUILDERS.get((module, name)):
            return lambda *arguments: builder(*arguments)
        if module in ("torch", "torch.storage"):
            dtype = _DTYPES.get(name) or _STORAGE_DTYPES.get(name)
            if dtype is not None:
                return dtype
        return type(f"{module}.{name}", (Inert,), {})

    def persistent_load(self, pid: Any) -> Storage:
        _, dtype, key, _, length, *view = pid
        if not isinstance(dtype, torch.dtype) or any(view):
            raise pickle.UnpicklingError(f"unsupported storage {pid!r}")
        return self.storages.setdefault(str(key), Storage(str(key), dtype, length))
