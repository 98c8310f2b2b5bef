"""Prometheus's view of the engine's `Stats`, under Paceline's, TGI's and vLLM's names.

It is built when scraped, so a step pays nothing, and the three sets of names cannot disagree.
"""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.records import BLOCK_TOKENS
from paceline.server.monitoring import exposition
from paceline.server.monitoring.exposition import Series, labels_text


class Metrics:
    """With several models every series has the label `model`, or vLLM's own `model_name`."""

    MEDIA_TYPE = exposition.MEDIA_TYPE

    def __init__(self, engines: Engines) -> None:
        several = len(engines) > 1
        self._models = {
            engine.name if several else "": _ModelMetrics(engine, number, several)
            for number, engine in enumerate(engines)
        }
        self._modelless = Counter({"404": 0} if several else {})  # refusals
        self._process = CollectorRegistry()
        ProcessCollector(registry=self._process)

    def count_refusal(self, status: int, model: str) -> None:
        known = self._models.get(model)
        (known.refusals if known else self._modelless)[str(status)] += 1

    def text(self) -> bytes:
        parts = []
        for alike in zip(*(model.series() for model in self._models.values()), strict=True):
            first = alike[0][0]  # the samples of one name must be together
            parts += [first.heading(), *(series.samples(labels) for series, labels in alike)]
            if first.name == "paceline_refusals_total":
                parts.append(first._replace(value=self._modelless).samples(labels_text(model="")))
        return "".join(parts).encode(errors="replace") + generate_latest(self._process)


class _ModelMetrics:
    def __init__(self, engine: Engine, number: int, several: bool) -> None:
        self.refusals = Counter({"400": 0, "429": 0, "503": 0})  # a rate needs its first zero
        self._engine, self._number, self._several = engine, number, several

    def series(self) -> list[tuple[Series, str]]:
        """Each with its labels. Every model has the same ones, in the same order."""
        engine, number = self._engine, self._number
        own = {s.name: s for s in (*self._gauges(), *self._counters(), *self._histograms())}
        model = labels_text(model=engine.name) if self._several else ""
        vllm = labels_text(engine=number, model_name=engine.name)
        blocks = (engine.stats.load.kv_capacity_tokens or 0) // BLOCK_TOKENS
        cache = labels_text(engine=number, block_size=BLOCK_TOKENS, num_gpu_blocks=blocks)
        return [
            *((series._replace(name=f"paceline_{name}"), model) for name, series in own.items()),
            *((own[ours]._replace(name=name), model) for name, ours in _TGI_NAMES.items()),
            *((series, model) for series in self._derived_for_tgi()),
            *((own[ours]._replace(name=name), vllm) for name, ours in _VLLM_NAMES.items()),
            *((series, vllm) for series in self._derived_for_vllm()),
            (Series("gauge", "vllm:cache_config_info", 1, "The cache's shape."), cache),
        ]

    def _gauges(self) -> Iterator[Series]:
        engine, load = self._engine, self._engine.stats.load
        for name, value, meaning in (
            ("requests_open", engine.open_requests, "Requests accepted and not yet ended."),
            ("sequences_running", load.running, "Sequences that have a seat."),
            ("sequences_waiting", load.waiting, "Sequences in the queue."),
            ("model_loaded", int(engine.is_loaded), "1 while the weights are in memory."),
            ("seats", engine.config.max_num_seqs, "Seats in the batch."),
            ("ttft_target_seconds", engine.targets.ttft, "The first-token target in force."),
            ("gap_target_seconds", engine.targets.gap, "The gap target in force."),
            ("kv_cache_tokens", load.kv_capacity_tokens, "Room in the KV cache."),
            ("kv_cache_used_tokens", load.kv_tokens, "Room that running sequences hold."),
            ("kv_cache_idle_tokens", load.idle_cached_tokens, "Free room that holds a prefix."),
        ):
            yield Series("gauge", name, value or 0, meaning)

    def _counters(self) -> Iterator[Series]:
        stats = self._engine.stats
        for name, label, values, meaning in (
            ("requests", "outcome", stats.requests, "Accepted requests that have ended."),
            ("refusals", "status", self.refusals, "Requests that were not accepted."),
            ("engine_seconds", "phase", stats.phase_seconds, "The engine's busy time."),
            ("kernel_seconds", "kind", stats.kernel_seconds, "Time inside the kernels."),
        ):
            yield Series("counter", f"{name}_total", {**values}, meaning, label)
        for name, value, meaning in (
            ("prefill_tokens", stats.prefill_tokens, "Prompt tokens computed, or computed again."),
            ("output_tokens", stats.output_tokens, "Tokens generated."),
            ("cached_tokens", stats.cached_tokens, "Prompt tokens found in the prefix cache."),
            ("drafts", stats.drafts, "Drafts that were verified."),
            ("drafted_tokens", stats.drafted_tokens, "Tokens in those drafts."),
            ("accepted_tokens", stats.accepted_tokens, "Draft tokens that were right."),
            ("preemptions", stats.preemptions, "Times that a sequence lost its seat."),
            ("model_loads", stats.loads, "Times that the model was loaded after the launch."),
            ("failed_steps", stats.failed_steps, "Steps that raised an error."),
        ):
            yield Series("counter", f"{name}_total", value, meaning)

    def _histograms(self) -> Iterator[Series]:
        stats = self._engine.stats
        step_seconds = stats.prefill_step_seconds + stats.decode_step_seconds
        for name, histogram, meaning in (
            ("intake_seconds", stats.intake_seconds, "Time to read, check and tokenise."),
            ("queue_seconds", stats.queue_seconds, "A request's wait for its first step."),
            ("prefill_seconds", stats.prefill_seconds, "A request's time in its prompt's steps."),
            ("decode_seconds", stats.decode_seconds, "A request's time in its answer's steps."),
            ("inference_seconds", stats.inference_seconds, "A request's time in steps."),
            ("paused_seconds", stats.paused_seconds, "A request's time left out of steps."),
            ("request_seconds", stats.total_seconds, "A request's whole time."),
            ("ttft_seconds", stats.ttft_seconds, "Time to a request's first token."),
            ("gap_seconds", stats.gap_seconds, "Time between two tokens of an answer."),
            ("request_prompt_tokens", stats.request_prompt_tokens, "A request's prompt."),
            ("request_output_tokens", stats.request_output_tokens, "A request's answers."),
            ("request_max_tokens", stats.request_max_tokens, "The most that an answer may have."),
            ("request_sequences", stats.request_sequences, "A request's choices or questions."),
            ("step_seconds", step_seconds, "Time of a step."),
            ("step_sequences", stats.step_sequences, "Batch size: sequences in a step."),
            ("step_tokens", stats.step_tokens, "Tokens computed in a step."),
        ):
            yield Series("histogram", name, histogram, meaning)

    def _derived_for_tgi(self) -> Iterator[Series]:
        stats, refusals = self._engine.stats, self.refusals
        ended = stats.requests
        received = sum(ended.values()) + self._engine.open_requests + refusals.total()
        no_room = refusals["429"] + refusals["503"]
        failures = {
            "validation": refusals.total() - no_room - refusals["499"],
            "overloaded": no_room,
            "generation": ended["failed"],
            "dropped": ended["aborted"] + refusals["499"],
        }
        yield Series("counter", "tgi_request_count", received, "Requests received.")
        yield Series("counter", "tgi_request_success", ended["completed"], "Requests completed.")
        yield Series("counter", "tgi_request_failure", failures, "Requests not completed.", "err")
        name = "tgi_request_inference_duration"
        yield Series("histogram", name, stats.inference_span_seconds, "First step to the end.")
        name = "tgi_request_mean_time_per_token_duration"
        yield Series("histogram", name, stats.seconds_per_token, "Time in steps, for each token.")

        seconds = {"prefill": stats.prefill_step_seconds, "decode": stats.decode_step_seconds}
        steps = {method: sum(histogram.counts) for method, histogram in seconds.items()}
        for name in ("tgi_batch_inference_count", "tgi_batch_inference_success"):
            yield Series("counter", name, steps, "Steps that ran to their end.", "method")
        for name in ("tgi_batch_inference_duration", "tgi_batch_forward_duration"):
            yield Series("histogram", name, seconds, "Time of a step.", "method")

    def _derived_for_vllm(self) -> Iterator[Series]:
        stats = self._engine.stats
        used = stats.load.kv_tokens / (stats.load.kv_capacity_tokens or 1)
        yield Series("gauge", "vllm:kv_cache_usage_perc", used, "Share of the cache held, 0 to 1.")
        for name in ("vllm:prompt_tokens_total", "vllm:prefix_cache_queries_total"):
            yield Series("counter", name, stats.request_prompt_tokens.sum, "Prompt tokens served.")
        endings = {
            **stats.answers,
            "abort": stats.requests["aborted"],
            "error": stats.requests["failed"],
        }
        name = "vllm:request_success_total"
        yield Series("counter", name, endings, "Answers that have ended.", "finished_reason")
        for phase, span, meaning in (
            ("prefill", stats.prefill_span_seconds, "First step to first token."),
            ("decode", stats.decode_span_seconds, "First token to the end."),
            ("inference", stats.inference_span_seconds, "First step to the end."),
        ):
            yield Series("histogram", f"vllm:request_{phase}_time_seconds", span, meaning)
        name = "vllm:request_time_per_output_token_seconds"
        yield Series("histogram", name, stats.mean_gap_seconds, "A request's mean gap.")
        name = "vllm:request_max_num_generation_tokens"
        yield Series("histogram", name, stats.longest_answer_tokens, "A request's longest answer.")


# Series that are one of Paceline's under another name.
_TGI_NAMES = {
    "tgi_queue_size": "sequences_waiting",
    "tgi_batch_current_size": "sequences_running",
    "tgi_batch_current_max_tokens": "kv_cache_used_tokens",
    "tgi_batch_max_total_tokens": "kv_cache_tokens",
    "tgi_batch_inference_failure": "failed_steps_total",
    "tgi_batch_next_size": "step_sequences",
    "tgi_request_duration": "request_seconds",
    "tgi_request_validation_duration": "intake_seconds",
    "tgi_request_queue_duration": "queue_seconds",
    "tgi_request_input_length": "request_prompt_tokens",
    "tgi_request_generated_tokens": "request_output_tokens",
    "tgi_request_max_new_tokens": "request_max_tokens",
}
_VLLM_NAMES = {
    "vllm:num_requests_running": "sequences_running",
    "vllm:num_requests_waiting": "sequences_waiting",
    "vllm:generation_tokens_total": "output_tokens_total",
    "vllm:prefix_cache_hits_total": "cached_tokens_total",
    "vllm:prompt_tokens_cached_total": "cached_tokens_total",
    "vllm:spec_decode_num_drafts_total": "drafts_total",
    "vllm:spec_decode_num_draft_tokens_total": "drafted_tokens_total",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens_total",
    "vllm:num_preemptions_total": "preemptions_total",
    "vllm:time_to_first_token_seconds": "ttft_seconds",
    "vllm:inter_token_latency_seconds": "gap_seconds",
    "vllm:e2e_request_latency_seconds": "request_seconds",
    "vllm:request_queue_time_seconds": "queue_seconds",
    "vllm:request_prompt_tokens": "request_prompt_tokens",
    "vllm:request_generation_tokens": "request_output_tokens",
    "vllm:request_params_max_tokens": "request_max_tokens",
    "vllm:request_params_n": "request_sequences",
    "vllm:iteration_tokens_total": "step_tokens",
}
