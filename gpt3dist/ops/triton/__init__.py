"""The triton back end: GPU kernels, cuBLAS for large matmuls, and CUDA graphs."""

from gpt3dist.ops.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
