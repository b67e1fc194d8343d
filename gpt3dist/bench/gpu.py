"""The stages of the GPU benchmark, which tools/gpu_check.py runs as processes of their own.

On the CPU they only rehearse: the tiny model stands in for each, and every size shrinks.
"""

import gc
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gpt3dist.bench.gpu_device import measure_device
from gpt3dist.bench.workloads import WORKLOADS, PromptSource, Workload
from gpt3dist.checkpoint import open_checkpoint
from gpt3dist.errors import EngineError
from gpt3dist.generator import Generator
from gpt3dist.model.layout import canonical_tensors
from gpt3dist.text import byte_tokenizer

WORKLOAD_MODEL = "gpt3-1.3b"
LARGE_BATCH = Workload("large batch", (128,) * 512, 128)
WIDE_BEAM = Workload("wide beam", (1000,), 3, beam_width=256)
_REPEATS = 3
_MOST_GAP = 0.1  # between bf16 log-probabilities; a wrong page or mask gives about 0.5

Figures = Iterator[tuple[str, float | str]]
Call = Callable[[Workload, list[list[int]]], object]


class Bench:
    def __init__(self, device: torch.device) -> None:
        self._device, self._rehearsal = device, device.type == "cpu"
        self._source = PromptSource(byte_tokenizer(257))

    def device(self) -> Figures:
        return measure_device(self._device)

    def workloads(self) -> Figures:
        with self._engine(WORKLOAD_MODEL) as engine:
            for name, workload in WORKLOADS.items():
                yield f"gpt3dist/{name}", self._time(partial(_generate, engine), workload)

    def targets(self) -> Figures:
        for preset in ("llama-1b", "gpt3-6.7b", "llama-8b"):
            with self._engine(preset) as engine:
                call, decode = partial(_generate, engine), WORKLOADS["decode"]
                seconds = self._time(call, decode) - self._time(call, replace(decode, new_tokens=1))
                steps = self._sized(decode).new_tokens - 1
                yield f"decode bytes/s/{preset}", self._step_bytes(preset) * steps / seconds
                if preset == "llama-8b":
                    sized = self._sized(LARGE_BATCH)
                    tokens = len(sized.lengths) * sized.new_tokens
                    yield "large batch tokens/s", tokens / self._time(call, LARGE_BATCH)
        with self._engine("qwen3-1.7b") as engine:
            yield "wide beam s", self._time(partial(_generate, engine), WIDE_BEAM)

    def baseline(self) -> Figures:
        from gpt3dist.bench.gpu_baseline import Baseline

        baseline = Baseline(self._preset(WORKLOAD_MODEL), self._device)
        # A static cache never shrinks, so short contexts go first.
        ordered = sorted(WORKLOADS.values(), key=lambda workload: workload.context)
        for cache in ("dynamic", "static"):
            for workload in ordered:
                seconds = self._time(partial(baseline.generate, cache), workload)
                yield f"{cache}/{workload.name}", seconds

    def _time(self, call: Call, workload: Workload) -> float:
        """The best wall time on fresh prompts, after a call that compiles and one that captures."""
        workload, times = self._sized(workload), []
        for _ in range(1 if self._rehearsal else 2 + _REPEATS):
            prompts = self._source.prompts(workload)
            start = time.perf_counter()
            call(workload, prompts)
            times.append(time.perf_counter() - start)
        return min(times[-_REPEATS:])

    @contextmanager
    def _engine(self, preset: str) -> Iterator[Generator]:
        gc.collect()  # torch would keep the last engine's memory, and the GPU would look full
        torch.cuda.empty_cache()
        kv_memory = "18GiB" if preset == "llama-8b" else "4GiB"  # the large batch takes 16
        with Generator(
            f"random:{self._preset(preset)}",
            backend="triton",
            device=self._device.type,
            dtype="bfloat16",
            kv_memory="4MiB" if self._rehearsal else kv_memory,
        ) as engine:
            yield engine
            for name in ("decode", "batch", "beam-long"):
                workload = self._sized(WORKLOADS[name])
                _check_logprobs(engine, workload, self._source.prompts(workload))

    def _step_bytes(self, preset: str) -> int:
        """The bf16 weights that a decode step reads. It only looks a row up in an embedding."""
        config = open_checkpoint(f"random:{self._preset(preset)}").config
        shapes = {name: spec.shape for name, spec in canonical_tensors(config).items()}
        shapes.pop("position_embeddings.weight", None)
        if not config.tied_head:
            del shapes["word_embeddings.weight"]
        return 2 * sum(map(math.prod, shapes.values()))

    def _preset(self, preset: str) -> str:
        return "tiny" if self._rehearsal else preset

    def _sized(self, workload: Workload) -> Workload:
        if not self._rehearsal:
            return workload
        lengths = tuple(5 + length % 3 for length in workload.lengths[:2])
        counts = workload.new_tokens, workload.samples, workload.beam_width
        return Workload(workload.name, lengths, *(min(count, 2) for count in counts))


def _generate(engine: Generator, workload: Workload, prompts: list[list[int]]) -> None:
    workload.check_complete([x.tokens for x in engine.generate(prompts, **workload.options())])


def _check_logprobs(engine: Generator, workload: Workload, prompts: list[list[int]]) -> None:
    """Decoding must agree with scoring, which runs other kernels on KV pages of its own."""
    results = engine.generate(prompts, logprobs=True, **workload.options())
    scores = engine.score([[*prompts[result.index], *result.tokens] for result in results])
    for result, score in zip(results, scores, strict=True):
        assert result.logprobs is not None
        gap = np.abs(np.subtract(result.logprobs, score.logprobs[-workload.new_tokens :])).max()
        if not gap < _MOST_GAP:
            raise EngineError(f"{workload.name}: a log-probability is {gap:.2g} from its score")


def main(stage: str, device: str, path: str) -> None:
    """Appends each figure to `path` as soon as it is known."""
    with open(path, "a", buffering=1) as file:
        for figure in getattr(Bench(torch.device(device)), stage)():
            print(json.dumps(figure), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
