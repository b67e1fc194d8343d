"""A first compilation in a process of its own, which runs this file as a script.

llguidance limits the work of matching but not all of compiling: a long chain of "$ref" overflows
its stack, and nested "allOf" takes exponential time. Neither may take the engine down.
"""

import resource
import subprocess
import sys
import threading

CPU_SECONDS = 2
_STACK_BYTES = 2**20  # well below a thread's usual stack, so what passes here fits there


def survives(grammar: str) -> bool:
    """Whether `grammar` compiles, or is refused, within the limits."""
    command = [sys.executable, "-P", __file__]
    return subprocess.run(command, input=grammar.encode(), capture_output=True).returncode >= 0


def _compile() -> None:
    from llguidance import LLMatcher, LLTokenizer

    LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode()).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile).start()
