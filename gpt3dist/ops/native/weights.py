"""Packing weights into the layouts that the kernels read."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gpt3dist.ops.capabilities import CAPABILITIES
from gpt3dist.ops.native import abi
from gpt3dist.ops.native.abi import FORMATS, Format, round_up
from gpt3dist.ops.native.library import ThreadPool, check, library
from gpt3dist.ops.native.memory import Arena, Bytes, allocate
from gpt3dist.ops.weight import Array, Weight, group_size_within, to_numpy

# Inputs that share a scale, unless a row-parallel layer's chunks decide. Long groups are faster,
# and the Hadamard transform is what lets int8 afford them.
_INT8_GROUP_SIZE = CAPABILITIES["native"].int8_group_size
_HADAMARD_GROUP_SIZE = 1024
# The closer a draft is to the real weights in size, the more its scales' bytes count.
_DRAFT_GROUP_SIZE = {Format.F32: 32, Format.F16: 64, Format.BF16: 64, Format.I8: 128}
_COPIED_ROWS = 4096  # some milliseconds of work for a thread
_SLACK = 128  # floats that a kernel may read past the end of a vector


def padded_vector(values: Array) -> np.ndarray:
    size = len(values) + _SLACK
    spare = np.zeros(size + abi.PAD, np.float32)
    start = -spare.ctypes.data % 64 // 4  # so that no vector load spans two cache lines
    vector = spare[start : start + size]
    vector[: len(values)] = to_numpy(values)
    return vector


def copy_table(weight: Weight, dtype: str, threads: int) -> np.ndarray:
    """An embedding that is only looked up needs no packing."""
    table = allocate(math.prod(weight.shape) * np.dtype(dtype).itemsize, small_end=1)
    table = table.view(dtype).reshape(weight.shape)

    @np.errstate(over="ignore")  # an infinity is reported when it reaches the logits
    def copy(first: int) -> None:
        rows = slice(first, first + _COPIED_ROWS)
        table[rows] = to_numpy(weight[(rows,)].dequantize())

    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(copy, range(0, len(table), _COPIED_ROWS)))
    return table


def address(array: np.ndarray | None) -> int | None:
    return None if array is None else array.ctypes.data


def stored_matrix(values: np.ndarray, scales: np.ndarray | None = None) -> abi.StoredMatrix:
    strides = (stride // values.itemsize for stride in values.strides)
    kind = FORMATS[values.dtype]
    return abi.StoredMatrix(address(values), address(scales), *strides, kind, len(values))


class HeadCalibration(NamedTuple):
    """A rounded head reads (x - mean) * gain, and adds the exact logits of the mean.

    GPT-2's last hidden state has a few huge, nearly constant channels, which would otherwise
    multiply the rounding errors of their weights.
    """

    shift: np.ndarray  # -mean
    gain: np.ndarray
    mean_logits: np.ndarray


@dataclass(eq=False)
class Packed:
    matrix: abi.Matrix
    memory: Bytes = field(repr=False)
    calibration: HeadCalibration | None = None
    looked_up: bool = False  # it is the embedding
    as_head: "Packed | None" = None  # a copy, if calibration has had to change the weights
    draft: "Packed | None" = None


class Packer:
    def __init__(self, pool: ThreadPool, kind: Format) -> None:
        self._pool, self._format, self._arena = pool, kind, Arena()
        self.lossy = kind == Format.I8  # the weights lose enough that the head is calibrated
        self.float_head: Weight | None = None  # kept until then

    def pack(self, parts: Sequence[Weight], gated: bool = False, chunk: int = 0) -> Packed:
        parts = [_readable(part) for part in parts]
        outputs, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
        int8 = self._format == Format.I8
        self.lossy |= self._format == Format.BF16 and parts[0].values.dtype == np.float32
        # Weights that were stored as int8 keep their levels, so they cannot be transformed.
        hadamard = int8 and any(part.format == "float" for part in parts)
        longest = _HADAMARD_GROUP_SIZE if hadamard else _INT8_GROUP_SIZE if int8 else inputs
        matrix = abi.Matrix(
            format=self._format,
            outputs=outputs // 2 if gated else outputs,
            inputs=inputs,
            group_size=chunk or round_up(max(min(longest, inputs), 1), abi.PAD),
            exact=chunk > 0,
            gated=gated,
            hadamard=hadamard,
        )
        packed = self._allocate(matrix)
        self._fill(packed, parts)
        return packed

    def calibrate(self, head: Packed, hidden: np.ndarray) -> None:
        """Pack the head again, for inputs like the sample rows `hidden`."""
        if self.float_head is None:
            return
        target, gain = head, np.ones_like(hidden[0])
        if self._format == Format.I8:
            gain = _smoothing_gain(hidden)
            # The embedding's bits must not depend on a sample that only the last stage sees.
            if head.looked_up:
                target = head.as_head = self._allocate(abi.Matrix.from_buffer_copy(head.matrix))
        target.calibration = self._fill(target, [_readable(self.float_head)], hidden.mean(0), gain)

    def is_smoothed(self, head: Packed) -> bool:
        return head.calibration is not None and self._format == Format.I8

    def draft(self, real: Packed, hidden: np.ndarray | None = None) -> Packed:
        """A 4-bit copy. A head that is not smoothed yet needs sample rows of its input."""
        draft = self._allocate(_draft_layout(real.matrix))
        if hidden is None:
            draft.calibration = real.calibration
            self._fill(draft, real)
            return draft
        draft.calibration = self._fill(draft, real, hidden.mean(0), _smoothing_gain(hidden))
        if real.calibration and draft.calibration:
            draft.calibration = draft.calibration._replace(mean_logits=real.calibration.mean_logits)
        return draft

    def draft_bytes(self, real: Packed) -> int:
        return self._bytes(_draft_layout(real.matrix))

    def _bytes(self, matrix: abi.Matrix) -> int:
        return library().g3_matrix_bytes(byref(self._pool.kernels), byref(matrix))

    def _allocate(self, matrix: abi.Matrix) -> Packed:
        memory = self._arena.allocate(self._bytes(matrix))
        matrix.data = memory.ctypes.data
        return Packed(matrix, memory)

    def _fill(
        self,
        target: Packed,
        origin: Sequence[Weight] | Packed,
        mean: np.ndarray | None = None,
        gain: np.ndarray | None = None,
    ) -> HeadCalibration | None:
        packed = byref(origin.matrix) if isinstance(origin, Packed) else None
        parts = [] if isinstance(origin, Packed) else origin
        stored = (abi.StoredMatrix * len(parts))(
            *(stored_matrix(p.values, p.scales) for p in parts)
        )
        vectors: list[np.ndarray | None] = [None] * 3
        calibration = None
        if mean is not None and gain is not None:
            mean_logits = padded_vector(np.zeros(round_up(target.matrix.outputs, _SLACK)))
            vectors = [padded_vector(gain), padded_vector(mean), mean_logits]
            calibration = HeadCalibration(
                padded_vector(-mean), padded_vector(1 / gain), mean_logits
            )
        arguments = byref(target.matrix), stored, len(parts), packed, *map(address, vectors)
        check(library().g3_pack(self._pool.handle, *arguments))
        return calibration


def _smoothing_gain(hidden: np.ndarray) -> np.ndarray:
    """SmoothQuant scaling: shares each channel's spread evenly between inputs and weights."""
    spread = hidden.std(0)
    return np.sqrt(np.maximum(spread / (np.median(spread) + 1e-20), 0.1))


def _readable(weight: Weight) -> Weight:
    """As NumPy arrays in a form that the packing kernel reads: at most one scale a row."""
    values = to_numpy(weight.values)
    scales = None if weight.format == "float" else weight.row_scales()
    return replace(
        weight,
        values=values if values.dtype in FORMATS else values.astype(np.float32),
        scales=None if scales is None else to_numpy(scales).astype(np.float32, "C"),
    )


def _draft_layout(real: abi.Matrix) -> abi.Matrix:
    """A draft only proposes, so its sums need not be exact."""
    chunk = real.group_size if real.exact else 0
    size = group_size_within(chunk, _DRAFT_GROUP_SIZE[Format(real.format)])
    return abi.Matrix(None, Format.I4, real.outputs, real.inputs, size, 0, real.gated, True)
