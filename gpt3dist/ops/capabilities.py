"""What each back end can do and the memory that it takes, known without importing it."""

from dataclasses import dataclass

import numpy as np

from gpt3dist.ops.interface import KVShape
from gpt3dist.ops.plan import PAGE_TOKENS


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    uses_torch: bool  # its arrays are torch tensors rather than NumPy arrays
    batch_invariant: bool = False  # a row's bits depend on no other row, nor on the degree
    asynchronous: bool = False  # a step is queued on the device, and gives `QueuedLogits`
    partial_sum_bytes: int = 4  # of an element of a row-parallel layer's all-reduce
    int8_group_size: int = 64  # the inputs that share a scale, or a lower bound on them
    int8_head: bool = False  # `quantize` also covers the output head
    int8_kv_dtype: str | None = None  # of KV memory under `quantize`; None for the model's
    head_alignment: int = 1  # KV memory pads a head to a multiple of this many elements
    odd_page_heads: bool = False  # a page is padded to an odd number of heads

    def weight_bytes(self, dtype: str, quantize: str | None) -> float:
        """Of one element of a matrix, with its share of an fp32 scale."""
        return 1 + 4 / self.int8_group_size if quantize else np.dtype(dtype).itemsize

    def kv_dtype(self, dtype: str, quantize: str | None) -> str:
        return (quantize and self.int8_kv_dtype) or dtype

    def kv_head_bytes(self, head_size: int, dtype: str, quantize: str | None) -> int:
        """Of one head's keys and values in one page."""
        width = -(-head_size // self.head_alignment) * self.head_alignment
        return 2 * PAGE_TOKENS * width * np.dtype(self.kv_dtype(dtype, quantize)).itemsize

    def page_bytes(self, shape: KVShape, dtype: str, quantize: str | None) -> int:
        heads = shape.layers * shape.heads | self.odd_page_heads
        return heads * self.kv_head_bytes(shape.head_size, dtype, quantize)


CAPABILITIES = {
    "native": Capabilities(
        uses_torch=False,
        batch_invariant=True,
        partial_sum_bytes=8,  # fixed-point terms in fp64
        int8_group_size=128,
        int8_head=True,
        int8_kv_dtype="bfloat16",
        head_alignment=16,  # the widest vector
        odd_page_heads=True,  # so that one head's pages fall into different cache sets
    ),
    "torch": Capabilities(uses_torch=True),
    "triton": Capabilities(uses_torch=True, asynchronous=True),
}
