"""What one request, and all of them together, may take from the server."""

from dataclasses import dataclass, field, fields
from typing import Any


def _limit(default: int, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A field's metadata holds its `help`."""

    max_body_bytes: int = _limit(2 << 20, "Largest request body.")
    # Half of the engine's batch on a CPU, so that one request leaves room for others.
    max_sequences: int = _limit(128, "Most prompts times samples or beams in one request.")
    max_reply_tokens: int = _limit(1 << 20, "Most tokens in one reply, top_logprobs included.")
    max_queue: int = _limit(1024, "Most sequences running or waiting; more get status 429.")
    stall_seconds: float = _limit(60, "Drop a client that is this slow to send or to read.")
    drain_seconds: float = _limit(60, "How long requests may go on after SIGTERM or Ctrl-C.")

    def __post_init__(self) -> None:
        for limit in fields(self):
            if not (value := getattr(self, limit.name)) > 0:
                raise ValueError(f"{limit.name} must be above 0, not {value}")

    def check_sequences(self, prompts: int, width: int) -> None:
        if prompts * width > (most := min(self.max_sequences, self.max_queue)):
            raise ValueError(
                f"{prompts} prompt(s) with n or beam_width {width} make {prompts * width} "
                f"sequences, and one request may have {most}; split the request"
            )

    def check_reply(self, tokens: int) -> None:
        if tokens > self.max_reply_tokens:
            raise ValueError(
                f"the reply could hold {tokens:,} tokens and top_logprobs, and the limit is "
                f"{self.max_reply_tokens:,}; ask for fewer, or split the request"
            )
