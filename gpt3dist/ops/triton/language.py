"""What lets one kernel source run both on a GPU and under Triton's interpreter."""

import triton
import triton.language as tl

# Triton fixes this for its own library functions when it is first imported.
INTERPRETED = tl.constexpr(not isinstance(tl.sum, triton.JITFunction))


def _interpreted_range(start: tl.tensor, end: tl.tensor, step: int) -> range:
    """The interpreter calls int() on a one-element array, which NumPy 2.4 refuses."""
    return range(start.handle.data.item(), end.handle.data.item(), step)


# A loop whose bounds are known only at run time. Unlike `while`, its loads are pipelined.
runtime_range = _interpreted_range if INTERPRETED else tl.range


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b in fp32. Triton's default would round fp32 operands to tf32."""
    if INTERPRETED:  # it would multiply the bit patterns of bf16 values
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
