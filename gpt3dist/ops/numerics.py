"""Naming a back end's arithmetic, so that stored results can be known to be reproducible."""

from gpt3dist.ops.capabilities import CAPABILITIES
from gpt3dist.ops.native.library import ThreadPool

# Raise this in any release that can give other tokens or log-probabilities for the same request:
# a kernel's rounding, a sampling rule, how a prompt is encoded, or which settings are honoured.
_REVISION = 4
# Instruction sets whose kernels give the same bits as another's.
_SAME_BITS = {"avxvnni": "avx2", "zen5": "avx512bf16"}


def numerics_id(backend: str) -> str:
    return f"{backend}-{_REVISION}"


def instruction_set(backend: str) -> str | None:
    """The one that this process runs, on the native back end."""
    return None if CAPABILITIES[backend].uses_torch else ThreadPool().isa


def same_bits(first: object, second: object) -> bool:
    """Whether two instruction sets round alike."""
    return _SAME_BITS.get(str(first), first) == _SAME_BITS.get(str(second), second)
