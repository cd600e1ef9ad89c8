"""What `/metrics` shows."""

from __future__ import annotations

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self, queued: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "onnxseq_requests",
            "Requests. 499 is a hang-up.",
            ["route", "status"],
            registry=registry,
        )
        self._seconds = Histogram(
            "onnxseq_request_seconds",
            "Time to answer",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        self.batch_tokens = Histogram(
            "onnxseq_batch_tokens",
            "Tokens in a batch",
            registry=registry,
            buckets=[4**power for power in range(2, 8)],
        )
        waiting = Gauge("onnxseq_queued_texts", "Texts of unanswered requests", registry=registry)
        waiting.set_function(queued)

    def count(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
