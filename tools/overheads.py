"""Measures what the race does not: start-up, memory, interfaces, degrees, quality and loading.

Run it on an idle machine. Two things that are compared take turns, and the median pair counts.
"""

import contextlib
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click
import psutil

import gpt3dist
from gpt3dist import Generator
from gpt3dist.bench.workloads import WORKLOADS, PromptSource, Workload, prose

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-{}-Instruct"
COMMAND = [sys.executable, "-m", "gpt3dist"]
Rows = Iterator[tuple[str, str]]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ratio(first: Callable[[], float], second: Callable[[], float], turns: int = 7) -> str:
    pairs = sorted(((first(), second()) for _ in range(turns)), key=lambda pair: pair[0] / pair[1])
    a, b = pairs[turns // 2]
    return f"{a / b:.2f}x ({a:.3f} s against {b:.3f} s)"


def timer(generator: Generator, workload: Workload, **changes: Any) -> Callable[[], float]:
    """Timers of one workload draw the same series of prompts and, with one seed, of tokens."""
    source, options = PromptSource(generator.tokenizer), workload.options() | {"seed": 1} | changes
    return lambda: seconds(lambda: generator.generate(source.prompts(workload), **options))


def startup() -> Rows:
    """Whole runs of one token, from a warm page cache. `import torch` calibrates the machine."""

    def timed(*line: str) -> Callable[[], float]:
        return partial(seconds, partial(subprocess.run, line, capture_output=True, check=True))

    import_torch = timed(sys.executable, "-c", "import torch")
    one_token = "--prompt=Hi", "--temperature=0", "--max-new-tokens=1"
    script = sys.executable, str(Path(__file__).with_name("generate.py")), *one_token
    large = f"--model={SMOLLM.format('1.7B')}", "--quantize=int8"
    for title, run in (
        ("GPT-2, tools/generate.py", timed(*script)),
        ("GPT-2", timed(*COMMAND, "generate", *one_token)),
        ("GPT-2 at tp 8", timed(*COMMAND, "generate", *one_token, "--tp=8")),
        ("SmolLM2-1.7B in int8", timed(*COMMAND, "generate", *one_token, *large)),
    ):
        run()  # downloads the model, and reads it into the page cache
        yield f"One token / import torch, {title}", ratio(run, import_torch, turns=5)


def peak_memory(line: list[str]) -> float:
    """MiB: the PSS of a command's processes, without mapped checkpoint files."""
    peak, run = 0, psutil.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while run.poll() is None:
        with contextlib.suppress(psutil.Error):
            maps = [m for p in (run, *run.children(recursive=True)) for m in p.memory_maps()]
            held = (m.pss for m in maps if not re.search(r"/blobs/|\.safetensors$|\.pt$", m.path))
            peak = max(peak, sum(held))
        time.sleep(0.05)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, line)
    return peak / 2**20


def memory() -> Rows:
    import_torch = [sys.executable, "-c", "import torch"]
    yield "Peak memory of import torch", f"{peak_memory(import_torch):,.0f} MiB"
    for tp in 1, 2, 8:
        options = ["--prompt=Hi", "--max-new-tokens=128", "--ignore-eos"]
        peak = peak_memory([*COMMAND, "generate", f"--tp={tp}", *options])
        yield f"Peak memory at tp {tp}", f"{peak:,.0f} MiB"
    with Generator(GPT2, tp=2) as generator:
        generator.generate("Hi")
        ranks = list(map(psutil.Process, generator.rank_pids))
        time.sleep(0.1)
        before = sum(sum(rank.cpu_times()[:2]) for rank in ranks)
        time.sleep(3)
        used = sum(sum(rank.cpu_times()[:2]) for rank in ranks) - before
    yield "CPU time in 3 idle seconds", f"{used:.2f} s"


def degrees() -> Rows:
    for tp in 2, 8:
        with Generator(GPT2) as one, Generator(GPT2, tp=tp) as many:
            for name in "decode", "prefill", "sample", "beam-job":
                work = WORKLOADS[name]
                yield f"tp {tp} / tp 1, {name}", ratio(timer(many, work), timer(one, work))


def interfaces() -> Rows:
    decode, batch = WORKLOADS["decode"], WORKLOADS["batch"]
    with Generator(GPT2) as generator, tempfile.TemporaryDirectory() as folder:
        source, options = PromptSource(generator.tokenizer), decode.options() | {"seed": 1}
        [prompt] = source.prompts(decode)
        yield (
            "Stream / API",
            ratio(
                lambda: seconds(lambda: list(generator.stream_generate(prompt, **options))),
                lambda: seconds(lambda: generator.generate([prompt], **options)),
            ),
        )

        def first_call(through_command: bool) -> float:
            """A new process, as the command always is, so both build the draft."""
            timed = (
                f"import time, gpt3dist; g = gpt3dist.Generator({GPT2!r}); t = time.perf_counter();"
                "g.generate('Hi', max_new_tokens=512, ignore_eos=True, seed=1);"
                "print(f'tokens in {time.perf_counter() - t} s')"
            )
            flags = ["--prompt=Hi", "--max-new-tokens=512", "--ignore-eos", "--seed=1"]
            line = (
                [*COMMAND, "generate", *flags] if through_command else [sys.executable, "-c", timed]
            )
            run = subprocess.run(line, capture_output=True, text=True, check=True)
            return float(re.findall(r"tokens in ([\d.]+) s", run.stdout + run.stderr)[-1])

        yield "Command line / API", ratio(lambda: first_call(True), lambda: first_call(False))

        rows, options = Path(folder, "rows.jsonl"), batch.options() | {"max_new_tokens": 16}

        def texts() -> list[str]:
            prompts = [prompt for _ in range(4) for prompt in source.prompts(batch)]
            return list(map(generator.tokenizer.decode, prompts))

        def job() -> float:
            rows.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts()))
            output = Path(tempfile.mkdtemp(dir=folder), "out.jsonl")
            return gpt3dist.run_job(rows, output, generator, **options).seconds

        yield (
            "Job / API",
            ratio(job, lambda: seconds(lambda: generator.generate(texts(), **options)), 3),
        )


def steps() -> Rows:
    with Generator(GPT2) as generator:
        beams, rows = Workload("", (1,), 48, beam_width=16), Workload("", (1,) * 16, 48)
        greedy = timer(generator, rows, temperature=0)
        yield "16 beams / 16 greedy rows", ratio(timer(generator, beams), greedy)
    for title, settings, work in (
        ("fp32", {}, WORKLOADS["decode"]),
        ("int8", {"quantize": "int8"}, WORKLOADS["decode"]),
        ("fp32, 8 prompts", {}, Workload("", (32,) * 8, 64)),
    ):
        with Generator(GPT2, **settings) as on, Generator(GPT2, speculate=False, **settings) as off:
            yield f"Speculation on / off, {title}", ratio(timer(on, work), timer(off, work))


def quality() -> Rows:
    def perplexity(model: str, **settings: Any) -> float:
        with Generator(model, **settings) as generator:
            ids = generator.tokenizer.encode(prose())
            scores = generator.score([ids[i : i + 512] for i in range(0, len(ids), 512)])
        return math.exp(-statistics.fmean(x for score in scores for x in score.logprobs))

    for model in GPT2, f"{GPT2}-medium", SMOLLM.format("135M"), SMOLLM.format("360M"):
        exact = perplexity(model, dtype="float32")
        bf16, int8 = perplexity(model, dtype="bfloat16"), perplexity(model, quantize="int8")
        yield model, f"{exact:.2f}; bf16 {bf16 / exact - 1:+.2%}; int8 {int8 / exact - 1:+.2%}"


def job_sizes() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        for count in 10_000, 100_000:
            rows, output = Path(folder, f"{count}.txt"), Path(folder, f"{count}.jsonl")
            rows.write_text("".join(f"row {number}\n" for number in range(count)))
            flags = ["--model=random:tiny", "--max-new-tokens=4", f"--output={output}"]
            start, peak = time.perf_counter(), peak_memory([*COMMAND, "batch", str(rows), *flags])
            yield f"{count:,} rows", f"{time.perf_counter() - start:.1f} s, {peak:,.0f} MiB"


def loading() -> Rows:
    def load(folder: Path) -> None:
        Generator(folder).close()

    def read(folder: Path) -> None:
        buffer = bytearray(1 << 24)
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    for kind, tp in ("hf", 1), ("megatron", 2):
        with tempfile.TemporaryDirectory() as scratch:
            folder, copy = Path(scratch, "model"), Path(scratch, "copy")
            gpt3dist.convert("random:gpt3-2.7b", folder, to=kind, tp=tp)
            timers = (partial(seconds, partial(work, folder)) for work in (load, read))
            yield f"Load / read, 5.3 GB {kind}", ratio(*timers, turns=3)
            flags = [f"--model={folder}", "--prompt=a", "--max-new-tokens=1"]
            yield "  its peak memory", f"{peak_memory([*COMMAND, 'generate', *flags]):,.0f} MiB"
            took = seconds(partial(gpt3dist.convert, folder, copy, to="hf"))
            yield "  converting it to hf", f"{took:.1f} s"


PARTS = {
    part.__name__: part
    for part in (startup, memory, degrees, interfaces, steps, quality, job_sizes, loading)
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts: tuple[str, ...]) -> None:
    for part in parts or PARTS:
        for title, figure in PARTS[part]():
            click.echo(f"| {title} | {figure} |")


if __name__ == "__main__":
    main()
