"""What torchrun, or a launcher that sets the same variables, says about this process."""

import os

_VARIABLES = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"


def launched_ranks() -> int:
    """1 without a launcher."""
    return int(os.environ["WORLD_SIZE"]) if all(map(os.environ.get, _VARIABLES)) else 1


def launched_rank() -> int:
    return int(os.environ["RANK"]) if launched_ranks() > 1 else 0
