"""The triton back end: GPU kernels, cuBLAS for large products, and CUDA graphs for decoding."""

from gpt3dist.ops.triton.backend import TritonBackend

__all__ = ["TritonBackend"]
