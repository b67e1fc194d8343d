"""A time-limited compilation in a process of its own, which runs this file as a script.

llguidance limits the work of matching but not all of compiling: a long chain of "$ref" overflows
its stack, and nested "allOf" takes exponential time. Neither may take the engine down.
"""

import hashlib
import resource
import subprocess
import sys
import threading

CPU_SECONDS = 2
_STACK_BYTES = 2**20  # well below a thread's usual stack, so what passes here fits there
_REMEMBERED = 2**17  # verdicts, of about 100 bytes each

_verdicts: dict[bytes, bool] = {}


def passes(grammar: str) -> bool:
    """Whether `grammar` compiles, or is refused, within the limits."""
    data = grammar.encode()
    key = hashlib.blake2b(data, digest_size=16).digest()
    if (verdict := _verdicts.get(key)) is None:
        command = [sys.executable, "-P", __file__]
        verdict = subprocess.run(command, input=data, capture_output=True).returncode >= 0
        if len(_verdicts) >= _REMEMBERED:
            _verdicts.clear()
        _verdicts[key] = verdict
    return verdict


def _compile() -> None:
    from llguidance import LLMatcher, LLTokenizer

    LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode()).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile).start()
