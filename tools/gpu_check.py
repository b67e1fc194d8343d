"""Runs the GPU tests and the GPU benchmark within ten minutes, with no network.

Each stage is a process with a time limit, so one that fails or hangs costs only its own figures.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 570
STAGES = {
    "tests": 200,
    "device": 60,
    "workloads": 90,
    "targets": 180,
    "baseline": SECONDS,
}  # limits
# The tests mostly wait for the compiler. With workers, an illegal access spoils only one of them,
# and -v names each test as it ends, so that the log is of use after a timeout.
TESTS = ["-m", "pytest", "-v", "--tb=short", "--numprocesses=auto", "--maxprocesses=12"]
TESTS += ["tests/gpu", "tests/triton/kernels"]


def run_stage(name: str, arguments: list[str], seconds: float, output: Path) -> bool:
    log, start = output / f"{name}.log", time.monotonic()
    # The tests' cores go to their workers.
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if name == "tests" else {})
    command = [sys.executable, "-u", *arguments]
    try:
        with log.open("w") as file:
            process = subprocess.run(
                command, cwd=ROOT, env=environment, stdout=file, stderr=file, timeout=seconds
            )
        outcome = "FAILED" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        outcome = "OUT OF TIME"
    lines = log.read_text(errors="replace").splitlines()
    shown = lines[-15:] if outcome != "passed" else lines[-1:] if name == "tests" else []
    print(f"{name}: {outcome} ({time.monotonic() - start:.0f} s)", *shown, sep="\n    ", flush=True)
    return outcome == "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse at tiny sizes, interpreted")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="stages to run")
    parser.add_argument(
        "--output", type=Path, default=ROOT / "build/gpu-check", help="folder for logs and figures"
    )
    options = parser.parse_args()
    slack = 4 if options.cpu else 1  # the interpreter is slow
    deadline = time.monotonic() + SECONDS * slack
    os.environ.update(HF_HUB_OFFLINE="1", TRITON_INTERPRET=str(int(options.cpu)))
    # The package need not be installed, here or in the ranks that the stages start.
    sys.path.insert(0, str(ROOT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))

    import torch

    from gpt3dist.bench.gpu_table import tables

    if not options.cpu and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; --cpu rehearses without one")
    output = options.output.resolve()
    output.mkdir(parents=True, exist_ok=True)
    figures = output / "figures.jsonl"
    if options.only is STAGES:  # otherwise the other stages' figures stay, for the leads
        figures.unlink(missing_ok=True)
    figures.touch()
    passed = []
    for name, limit in STAGES.items():
        if name in options.only:
            device = "cpu" if options.cpu else "cuda"
            benchmark = ["-m", "gpt3dist.bench.gpu", name, device, str(figures)]
            seconds = max(0, min(limit * slack, deadline - time.monotonic()))
            passed.append(run_stage(name, TESTS if name == "tests" else benchmark, seconds, output))
    print(f"\n{tables(dict(map(json.loads, figures.read_text().splitlines())))}\n")
    print(f"{sum(passed)} of {len(passed)} stages passed. Logs and figures are in {output}")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
