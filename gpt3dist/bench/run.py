"""Timing a Generator on the workloads, beside what its machine could do at best."""

import time
from dataclasses import dataclass, replace

from gpt3dist.bench.floor import floor_seconds
from gpt3dist.bench.limits import measure_limits
from gpt3dist.bench.workloads import PromptSource, Workload
from gpt3dist.generator import Generator
from gpt3dist.text import byte_tokenizer

_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Timing:
    workload: str
    stream: bool
    runs: list[float]  # seconds for each whole call
    seconds: float  # the best
    tokens_per_second: float  # new tokens of all sequences; for prefill, prompt tokens
    floor: float
    share: float  # floor / seconds, which only speculation and caches can take past 1


class Bench:
    """Measures the machine's limits when it is made."""

    def __init__(self, generator: Generator) -> None:
        settings = generator.settings
        self.precision = settings.quantize or settings.dtype
        self.limits = measure_limits(settings)
        self._generator = generator
        self._source = PromptSource(
            generator.tokenizer or byte_tokenizer(generator.config.vocab_size)
        )

    def time(self, workload: Workload, repeats: int = 3, stream: bool = False) -> Timing:
        """The best of `repeats` calls on fresh prompts, after a shorter call to warm up."""
        config = self._generator.config
        workload.check_fits(config.max_positions)
        self._call(replace(workload, new_tokens=min(workload.new_tokens, _WARM_UP_TOKENS)), stream)
        runs = [self._call(workload, stream) for _ in range(repeats)]
        best, floor = min(runs), floor_seconds(workload, config, self.precision, self.limits)
        new_tokens = len(workload.lengths) * workload.width * workload.new_tokens
        tokens = new_tokens if workload.new_tokens > 1 else sum(workload.lengths)
        return Timing(workload.name, stream, runs, best, tokens / best, floor, floor / best)

    def _call(self, workload: Workload, stream: bool) -> float:
        prompts, options = self._source.prompts(workload), workload.options()
        start = time.perf_counter()
        if stream:
            chunks = self._generator.stream_generate(prompts[0], **options)
            results = [[token for chunk in chunks for token in chunk.tokens]]
        else:
            results = [result.tokens for result in self._generator.generate(prompts, **options)]
        seconds = time.perf_counter() - start
        workload.check_complete(results)
        return seconds
