"""A weight matrix with its storage format, as checkpoints hand it to the back ends."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import ml_dtypes
import numpy as np

# A NumPy array, often a view of a mapped file, or a torch tensor of a model that is in memory.
Array: TypeAlias = Any
WeightFormat = Literal["float", "int8"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)  # importing ml_dtypes also teaches NumPy this name


@dataclass(frozen=True, eq=False)
class Weight:
    """An [outputs, inputs] matrix whose elements are `(values - zeros) * scales`.

    The fields may be lazy tensors, in which case indexing reads the slice and nothing else.
    """

    format: WeightFormat
    values: Array  # [outputs, inputs]
    scales: Array | None = None  # [outputs, groups] fp32; None for "float"
    zeros: Array | None = None  # [outputs, groups]; None for a symmetric format
    group_size: int = 0  # consecutive inputs that share a scale; 0 for the whole row

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def __getitem__(self, index: tuple[slice, ...], /) -> Self:
        """Slice by logical rows and, optionally, columns. Columns must start on a group."""
        rows, columns = (*index, slice(None))[:2]
        groups = slice(None)
        if self.group_size:
            start, stop, _ = columns.indices(self.shape[1])
            if start % self.group_size and start < stop:
                raise ValueError(f"column {start} is inside a group of {self.group_size} weights")
            groups = slice(start // self.group_size, -(-stop // self.group_size))
        scales, zeros = (x if x is None else x[rows, groups] for x in (self.scales, self.zeros))
        return replace(self, values=self.values[rows, columns], scales=scales, zeros=zeros)

    def row_scales(self) -> Array:
        """[outputs, 1], for kernels that keep the stored levels and know no other layout."""
        if self.scales is None or self.group_size or self.zeros is not None:
            raise ValueError("the int8 kernels need symmetric weights with one scale a row")
        return self.scales

    def dequantize(self) -> Array:
        """The elements as floats: fp32, unless they are stored as floats. It reads them all."""
        whole = self[slice(None), slice(None)]
        if self.format == "float":
            return whole.values
        group = np.arange(self.shape[1]) // self.group_size if self.group_size else slice(None)
        values = to_numpy(whole.values).astype(np.float32)
        if whole.zeros is not None:
            values -= to_numpy(whole.zeros)[:, group]
        values *= to_numpy(whole.scales)[:, group]
        return values


def group_size_within(chunk: int, preferred: int) -> int:
    """A quantization group never crosses a row-parallel chunk, so no scale depends on the degree.

    `chunk` is 0 for a column-parallel weight.
    """
    return chunk if chunk % preferred else preferred


def to_numpy(array: Array) -> np.ndarray:
    """A view of a CPU tensor, or a copy of one on a GPU. An array is returned as it is."""
    if isinstance(array, np.ndarray):
        return array
    import torch  # already imported by whoever made the tensor

    tensor = array.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()
