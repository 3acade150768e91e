"""Prometheus metrics: what answers reused, the queue, and the KV store's own figures."""

from collections.abc import Iterator
from contextlib import suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ragcache.backends.base import Backend
from ragcache.errors import RagCacheError
from ragcache.records import Answer

ORIGINS = ("reused", "recomputed", "fresh")
_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60)
_STORE = (
    ("lookups", CounterMetricFamily, "Chunks looked up, by the tier that had them, or miss."),
    ("bytes", GaugeMetricFamily, "Stored KV."),
    ("evictions", CounterMetricFamily, "Entries evicted to keep within the budget."),
)


class Metrics(Collector):
    """Thread-safe."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.registry = own = CollectorRegistry()
        self.ttft = Histogram(
            "ragcache_ttft_seconds", "Time to the first token.", ["policy"], buckets=_BUCKETS, registry=own
        )
        self.prompt_tokens = Counter("ragcache_prompt_tokens", "By where the KV came from.", ["origin"], registry=own)
        self.completion_tokens = Counter("ragcache_completion_tokens", "Tokens generated.", registry=own)
        self.answers = Counter("ragcache_answers", "By finish reason, or cancelled or failed.", ["end"], registry=own)
        self.queued = Gauge("ragcache_queue_requests", "Requests that run or wait.", registry=own)
        self.queue_size = Gauge("ragcache_queue_size", "The most requests that may run or wait.", registry=own)
        self.refused = Counter("ragcache_queue_refusals", "Requests refused with 429.", registry=own)
        for origin in ORIGINS:
            self.prompt_tokens.labels(origin)
        ProcessCollector(registry=own)
        own.register(self)

    def observe(self, answer: Answer) -> None:
        usage = answer.usage
        self.ttft.labels(usage.policy).observe(usage.ttft_ms / 1000)
        self.completion_tokens.inc(usage.completion_tokens)
        for origin in ORIGINS:
            self.prompt_tokens.labels(origin).inc(getattr(usage, f"{origin}_tokens"))

    def tokens_by_origin(self) -> dict[str, int]:
        samples = (sample for family in self.prompt_tokens.collect() for sample in family.samples)
        return {sample.labels["origin"]: int(sample.value) for sample in samples if sample.name.endswith("_total")}

    def collect(self) -> Iterator[Metric]:
        figures = {}
        with suppress(RagCacheError):
            figures = self._backend.figures()
        yield GaugeMetricFamily("ragcache_backend_up", "Whether the backend gave its figures.", bool(figures))
        for name, kind, meaning in _STORE:
            family = kind(f"ragcache_kv_{name}", meaning, labels=["tier"])
            for tier, value in figures.get(name, {}).items():
                family.add_metric([tier], value)
            yield family
