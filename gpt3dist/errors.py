"""Errors that a user can act on. Bad arguments raise plain ValueError or TypeError."""


class CheckpointError(ValueError):
    """A model, adapter or tokenizer is missing, damaged or unsupported."""


class EngineError(RuntimeError):
    """The engine cannot finish the work: a dead rank, a closed Generator, a NaN in the logits."""
