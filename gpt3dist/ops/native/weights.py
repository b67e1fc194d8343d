"""Packing weights into the layouts that the kernels read."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpt3dist.ops.gguf_blocks import BLOCK_TYPES
from gpt3dist.ops.native import abi
from gpt3dist.ops.native.abi import Format, Scaling, round_up
from gpt3dist.ops.native.formats import Matrices, choose_layout
from gpt3dist.ops.native.library import ThreadPool, check, library
from gpt3dist.ops.native.memory import Arena, Bytes, allocate
from gpt3dist.ops.native.stored import address, describe, input_order
from gpt3dist.ops.weight import Array, Weight, group_size_within, to_numpy

# The closer a draft is to the real weights in size, the more its scales' bytes count.
_DRAFT_GROUP_SIZE = {Format.F32: 32, Format.F16: 64, Format.BF16: 64}
_HEAD_BITS = 6  # under `quantize="int4"`; 4 would lose as much as all the layers do
_LARGEST_RATIO = 1e8  # of an input's mean square to the median, so no gain is below 0.01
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
    input_scales: np.ndarray | None = None  # a Weight's, padded; they multiply the activations
    # For a NESTED matrix that awaits calibration: what reads its parts, and its inputs' squares.
    sources: list[Callable[[], Weight]] | None = field(default=None, repr=False)
    squares: np.ndarray | None = field(default=None, repr=False)

    def input_vector(self, dtype: type) -> np.ndarray:
        """The matrix's `gain` or `order`, padded, which ends its memory."""
        return self.memory[-_vector_bytes(self.matrix) :].view(dtype)


class Packer:
    """`kind` and `quantize` are those of `choose_layout`."""

    def __init__(self, pool: ThreadPool, kind: Format, quantize: str | None = None) -> None:
        self._pool, self._format, self._quantize, self._arena = pool, kind, quantize, Arena()
        # Weights are rounded here so much that a sample is run to calibrate them. A GGUF file's
        # matrices, its head included, arrive rounded, so it starts sooner without.
        self.lossy = kind == Format.I8 and quantize not in BLOCK_TYPES
        self.float_head: Weight | None = None  # kept until then
        self._uncalibrated: list[Packed] = []

    def pack(self, parts: Sequence[Weight], gated: bool = False, chunk: int = 0) -> Packed:
        return self.pack_alike([parts], gated, chunk)[0]

    def pack_alike(self, matrices: Matrices, gated: bool, chunk: int) -> list[Packed]:
        layout = self._layout(matrices, gated, chunk)
        calibrated = layout.coding.scaling == Scaling.NESTED
        results = [self._pack(layout, parts, calibrated) for parts in matrices]
        self._uncalibrated += results if calibrated else []
        return results

    def pack_table(self, weight: Weight, head: bool) -> Packed | None:
        """None for an embedding that stays in floats. No table has gains: a tied embedding's bits
        must not depend on a sample that only the last stage sees."""
        stored = weight.format != "float" and not weight.is_plain_int8
        if not (head or (self._format == Format.I8 and (stored or weight.table_bits))):
            return None
        layout = self._layout([[weight]], False, 0)
        if layout.coding.scaling == Scaling.NESTED:
            layout.coding.bits, layout.search = weight.table_bits or _HEAD_BITS, True
        if head and self.lossy and weight.format == "float":
            self.float_head = weight
        return self._pack(layout, [weight], False)

    def calibrate_inputs(self) -> None:
        """Round the new NESTED matrices again, with gains from the `squares` that a sample left."""
        matrices, self._uncalibrated = self._uncalibrated, []
        for packed in matrices:
            if packed.squares is not None:
                inputs, size = packed.matrix.inputs, packed.matrix.group_size
                gain = _input_gain(packed.squares[:inputs], size)
                packed.input_vector(np.float32)[:inputs] = gain
            packed.matrix.search = True
            self._fill(packed, [read() for read in packed.sources or ()])
            packed.sources = packed.squares = None

    def calibrate(self, head: Packed, hidden: np.ndarray) -> None:
        """Pack the head again, for inputs like the sample rows `hidden`."""
        if self.float_head is None:
            return
        target, gain = head, np.ones_like(hidden[0])
        if head.matrix.format == Format.I8:
            gain = _smoothing_gain(hidden)
            # The embedding's bits must not depend on a sample that only the last stage sees.
            if head.looked_up:
                target = head.as_head = self._allocate(abi.Matrix.from_buffer_copy(head.matrix))
        target.calibration = self._fill(target, [self.float_head], hidden.mean(0), gain)

    def is_smoothed(self, head: Packed) -> bool:
        return head.calibration is not None and head.matrix.format == Format.I8

    def draft(self, real: Packed, hidden: np.ndarray | None = None) -> Packed:
        """A 4-bit copy. A head that is not smoothed yet needs sample rows of its input."""
        draft = self._allocate(_draft_layout(real.matrix))
        draft.input_scales = real.input_scales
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

    def _layout(self, matrices: Matrices, gated: bool, chunk: int) -> abi.Matrix:
        self.lossy |= self._format == Format.BF16 and _is_float32(matrices[0][0])
        return choose_layout(matrices, self._format, self._quantize, gated, chunk)

    def _pack(self, layout: abi.Matrix, parts: Sequence[Weight], calibrated: bool) -> Packed:
        matrix = abi.Matrix.from_buffer_copy(layout)
        keeps_levels = matrix.format == Format.COMPRESSED and not matrix.hadamard
        order = input_order(parts[0]) if keeps_levels and parts[0].group_index is not None else None
        packed = self._allocate(matrix, calibrated or order is not None)
        if order is not None:
            vector = packed.input_vector(np.int32)
            vector[: len(order)], vector[len(order) :], matrix.order = order, 0, address(vector)
        if calibrated:
            vector = packed.input_vector(np.float32)
            vector[:], matrix.gain = 1, address(vector)
            packed.sources = [part.reread or partial(replace, part) for part in parts]
        if parts[0].input_scales is not None:
            packed.input_scales = padded_vector(parts[0].read_input_scales())
        self._fill(packed, parts)
        return packed

    def _bytes(self, matrix: abi.Matrix) -> int:
        return library().g3_matrix_bytes(byref(self._pool.kernels), byref(matrix))

    def _allocate(self, matrix: abi.Matrix, input_vector: bool = False) -> Packed:
        memory = self._arena.allocate(self._bytes(matrix) + input_vector * _vector_bytes(matrix))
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
        chunk = target.matrix.group_size * target.matrix.exact
        described = [describe(p, chunk, target.matrix.format == Format.COMPRESSED) for p in parts]
        stored = (abi.StoredMatrix * len(parts))(*described)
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


def _is_float32(weight: Weight) -> bool:
    return weight.format == "float" and str(weight.values.dtype).endswith("float32")


def _vector_bytes(matrix: abi.Matrix) -> int:
    return 4 * round_up(matrix.inputs + abi.PAD, abi.PAD)


def _smoothing_gain(hidden: np.ndarray) -> np.ndarray:
    """SmoothQuant scaling: shares each channel's spread evenly between inputs and weights."""
    spread = hidden.std(0)
    # np.median would import numpy.ma, which takes a hundredth of a second of every start.
    median = np.sort(spread)[(len(spread) - 1) // 2 : len(spread) // 2 + 1].mean()
    return np.sqrt(np.maximum(spread / (median + 1e-20), 0.1))


def _input_gain(squares: np.ndarray, group_size: int) -> np.ndarray:
    """Activation-aware scaling (AWQ) from each input's mean square.

    An input that is large gets a gain below 1, so its weights are enlarged and rounded more finely.
    The fourth root gives the least error once the Hadamard transform has evened it out. Adding the
    group's median keeps a short sample from neglecting inputs that it happened not to excite.
    """
    whole = len(squares) - len(squares) % group_size
    gains = [np.ones(0, np.float32)]
    for groups in (squares[:whole].reshape(-1, group_size), squares[None, whole:]):
        if groups.size:
            with np.errstate(all="ignore"):  # an expert that no row chose has only zeros
                ratios = groups / np.sort(groups)[:, groups.shape[1] // 2, None]
            ratios = np.nan_to_num(ratios, nan=0, posinf=0).clip(0, _LARGEST_RATIO)
            gains.append(1 / np.sqrt(np.sqrt(1 + ratios)).ravel())
    return np.concatenate(gains)


def _draft_layout(real: abi.Matrix) -> abi.Matrix:
    """A draft only proposes, so its sums need not be exact."""
    chunk = real.group_size * real.exact
    size = group_size_within(chunk, _DRAFT_GROUP_SIZE.get(Format(real.format), 128))
    return abi.Matrix(None, Format.I4, real.outputs, real.inputs, size, 0, real.gated, True)
