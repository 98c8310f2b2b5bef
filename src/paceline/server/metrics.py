"""Prometheus's view of the engine's `Stats`. It is built when scraped, so a step pays nothing."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from paceline.engine.engine import Engine
from paceline.engine.stats import Histogram


class Metrics(Collector):
    MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._refusals = Counter({"400": 0, "429": 0, "503": 0})  # a rate needs its first zero
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def count_refusal(self, status: int) -> None:
        self._refusals[str(status)] += 1

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._counters()
        yield from self._histograms()

    def _gauges(self) -> Iterator[Metric]:
        engine, load = self._engine, self._engine.stats.load
        for name, value, meaning in (
            ("requests_open", engine.open_requests, "Requests accepted and not yet ended."),
            ("sequences_running", load.running, "Sequences that have a seat."),
            ("sequences_waiting", load.waiting, "Sequences in the queue."),
            ("seats", engine.settings.max_num_seqs, "Seats in the batch."),
            ("kv_cache_tokens", load.kv_capacity_tokens, "Room in the KV cache."),
            ("kv_cache_used_tokens", load.kv_tokens, "Room that running sequences hold."),
            ("kv_cache_idle_tokens", load.idle_cached_tokens, "Free room that holds a prefix."),
        ):
            yield GaugeMetricFamily(f"paceline_{name}", meaning, value)

    def _counters(self) -> Iterator[Metric]:
        stats = self._engine.stats
        yield _split("requests", "outcome", stats.requests, "Accepted requests that have ended.")
        yield _split("refusals", "status", self._refusals, "Requests that were not accepted.")
        yield _split("engine_seconds", "phase", stats.phase_seconds, "The engine's busy time.")
        yield _split("kernel_seconds", "kind", stats.kernel_seconds, "Time inside the kernels.")
        for name, value, meaning in (
            ("prefill_tokens", stats.prefill_tokens, "Prompt tokens computed, or computed again."),
            ("output_tokens", stats.output_tokens, "Tokens generated."),
            ("cached_tokens", stats.cached_tokens, "Prompt tokens found in the prefix cache."),
            ("preemptions", stats.preemptions, "Times that a sequence lost its seat."),
            ("failed_steps", stats.failed_steps, "Steps that raised an error."),
        ):
            yield CounterMetricFamily(f"paceline_{name}", meaning, value)

    def _histograms(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for name, histogram, meaning in (
            ("queue_seconds", stats.queue_seconds, "A request's wait for its first step."),
            ("inference_seconds", stats.inference_seconds, "A request's time in steps."),
            ("paused_seconds", stats.paused_seconds, "A request's time left out of steps."),
            ("request_seconds", stats.total_seconds, "A request's whole time."),
            ("ttft_seconds", stats.ttft_seconds, "Time to a request's first token."),
            ("gap_seconds", stats.gap_seconds, "Time between two tokens of an answer."),
            ("request_prompt_tokens", stats.request_prompt_tokens, "A request's prompt."),
            ("request_output_tokens", stats.request_output_tokens, "A request's answers."),
            ("step_seconds", stats.step_seconds, "Time of a step."),
            ("step_sequences", stats.step_sequences, "Batch size: sequences in a step."),
            ("step_tokens", stats.step_tokens, "Tokens computed in a step."),
        ):
            yield _histogram(name, histogram, meaning)


def _split(name: str, label: str, values: Mapping[str, float], meaning: str) -> Metric:
    family = CounterMetricFamily(f"paceline_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _histogram(name: str, histogram: Histogram, meaning: str) -> Metric:
    bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"paceline_{name}", meaning, buckets, histogram.sum)
