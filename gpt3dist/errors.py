"""Errors that a user can act on. Bad arguments raise plain ValueError or TypeError."""


class CheckpointError(ValueError):
    """A model, adapter or tokenizer is missing, damaged or unsupported."""


class EngineError(RuntimeError):
    """The engine cannot finish the work: a dead rank, a closed Generator, a NaN in the logits."""


class NoRoomError(ValueError):
    """A request could never fit the KV memory. `needed` and `room` count tokens."""

    def __init__(self, needed: int, room: int | None = None) -> None:
        self.needed = needed
        shortage = "more than there is" if room is None else f"and there is room for {room:,}"
        super().__init__(
            f"this request can need {needed:,} tokens of KV memory, {shortage}; "
            "raise kv_memory, or ask for fewer tokens or beams"
        )


def unsupported(setting: str, value: object) -> CheckpointError:
    return CheckpointError(f"the checkpoint sets {setting}={value!r}, which is not supported")
