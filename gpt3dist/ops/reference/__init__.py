"""The torch back end: the readable, differentiable twin of every fast operator."""

from gpt3dist.ops.reference.backend import TorchBackend

__all__ = ["TorchBackend"]
