"""What /metrics shows."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpt3dist.generator import Generator

_SECONDS = 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300
_ENGINE = {  # by the field of Stats
    "steps": (CounterMetricFamily, "engine_steps", "Forward passes."),
    "rows": (CounterMetricFamily, "engine_rows", "Tokens that the model has run."),
    "preemptions": (CounterMetricFamily, "preemptions", "Prompts preempted for KV memory."),
    "running": (GaugeMetricFamily, "running_prompts", "Prompts in the batch."),
    "pages_in_use": (GaugeMetricFamily, "kv_pages_in_use", "KV pages that requests hold."),
    "pages": (GaugeMetricFamily, "kv_pages", "KV pages in all."),
}


class Metrics(Collector):
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self.registry = registry = CollectorRegistry()  # not the global one: servers can be many
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "gpt3dist_requests", "Requests that have ended.", ("route", "status"), registry=registry
        )
        self.prompt_tokens, self.generated_tokens = (
            Counter(f"gpt3dist_{kind}_tokens", help, registry=registry)
            for kind, help in (("prompt", "Tokens accepted."), ("generated", "Tokens returned."))
        )
        self.request_seconds, self.first_chunk_seconds = (
            Histogram(f"gpt3dist_{kind}_seconds", help, registry=registry, buckets=_SECONDS)
            for kind, help in (
                ("request", "Time to the end of a generation request."),
                ("first_chunk", "Time to a stream's first chunk."),
            )
        )
        self.sequences = Gauge(
            "gpt3dist_sequences", "Sequences running or waiting.", registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        stats = asdict(self._generator.stats())
        for field, (family, name, help) in _ENGINE.items():
            yield family(f"gpt3dist_{name}", help, value=stats[field])
