"""What the engine has measured. Each quantity is taken once, here; metrics are views of it.

Only the engine's thread writes, so there are no locks, and a reader may be one step behind.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from paceline.scheduling import Load, PlannedStep, Request

Phase = Literal["plan", "run", "deliver"]
RequestEnding = Literal["completed", "aborted", "failed"]

# Fine near the default targets of 100 ms and 1 s, which are both bounds.
_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1, 1.5, 2.5, 5, 7.5, 10, 15, 30, 60, 120, 300, 600),
)
_COUNTS = tuple(2**power for power in range(18))


class Histogram:
    """Counts for each upper bound, and one more for what lies above them all."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def __add__(self, other: "Histogram") -> "Histogram":
        both = Histogram(self.bounds)
        both.counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        both.sum = self.sum + other.sum
        return both


class EngineStats:
    def __init__(self, load: Load) -> None:
        self.load = load  # as of the latest plan
        self.requests = dict.fromkeys(get_args(RequestEnding), 0)
        self.answers = Counter(stop=0, length=0)  # of completed requests
        self.phase_seconds = dict.fromkeys(get_args(Phase), 0.0)
        self.kernel_seconds: Mapping[str, float] = {}  # the runner's own account of "run"
        self.prefill_tokens = 0  # as computed: less cache hits, plus recomputation
        self.output_tokens = 0
        self.cached_tokens = 0
        self.drafts = 0  # rows that had any
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.preemptions = 0
        self.failed_steps = 0
        self.loads = 0  # since the launch, on a server whose models do not all fit

        self.prefill_step_seconds = Histogram(_SECONDS)  # steps with any prompt work
        self.decode_step_seconds = Histogram(_SECONDS)
        self.step_sequences = Histogram(_COUNTS[:11])
        self.step_tokens = Histogram(_COUNTS[:14])
        self.ttft_seconds = Histogram(_SECONDS)
        self.gap_seconds = Histogram(_SECONDS)

        # Of every request that was accepted.
        self.intake_seconds = Histogram(_SECONDS)
        self.request_max_tokens = Histogram(_COUNTS)
        self.request_sequences = Histogram(_COUNTS[:11])

        # Of completed requests only, so that the times describe the same requests.
        self.queue_seconds = Histogram(_SECONDS)
        self.prefill_seconds = Histogram(_SECONDS)
        self.decode_seconds = Histogram(_SECONDS)
        self.inference_seconds = Histogram(_SECONDS)
        self.paused_seconds = Histogram(_SECONDS)
        # By the clock, so with pauses: first step to first token, from there to the end, and both.
        self.prefill_span_seconds = Histogram(_SECONDS)
        self.decode_span_seconds = Histogram(_SECONDS)
        self.inference_span_seconds = Histogram(_SECONDS)
        self.total_seconds = Histogram(_SECONDS)
        self.request_prompt_tokens = Histogram(_COUNTS)
        self.request_output_tokens = Histogram(_COUNTS)
        self.longest_answer_tokens = Histogram(_COUNTS)
        self.mean_gap_seconds = Histogram(_SECONDS)
        self.seconds_per_token = Histogram(_SECONDS)

    def add_arrival(self, request: Request) -> None:
        self.intake_seconds.add(request.intake_seconds)
        self.request_max_tokens.add(request.max_tokens)
        self.request_sequences.add(len(request.draws))

    def add_step(self, step: PlannedStep, ended_at: float) -> None:
        """Call this once the step is committed."""
        self.preemptions += len(step.preempted)
        self.prefill_tokens += step.work.prompt_tokens
        accepted = sum(step.accepted.values())
        self.output_tokens += accepted + sum(
            bool(row.readout and not row.readout.pooled) for row in step.rows
        )
        self.drafts += len(step.accepted)
        self.drafted_tokens += step.work.draft_tokens
        self.accepted_tokens += accepted
        seconds = self.prefill_step_seconds if step.work.prompt_tokens else self.decode_step_seconds
        seconds.add(ended_at - step.planned_at)
        self.step_sequences.add(len(step.rows))
        self.step_tokens.add(step.work.prompt_tokens + step.work.decode_tokens)
        for gap in step.gaps.values():
            self.gap_seconds.add(gap)
        for request in step.first_tokens:
            self.ttft_seconds.add(ended_at - request.arrival + request.intake_seconds)

    def add_ending(
        self, request: Request, ending: RequestEnding, finish_reasons: Sequence[str], now: float
    ) -> None:
        self.requests[ending] += 1
        if ending != "completed":
            return
        timing = request.timing(now)
        inference_seconds = (timing.prefill_ms + timing.decode_ms) / 1000
        answers = [sequence.output_tokens for sequence in request.sequences]
        longest = max(answers)
        # vLLM's series count an answer that ends in tool calls as one that stopped.
        self.answers.update("length" if each == "length" else "stop" for each in finish_reasons)
        self.cached_tokens += request.account.cached_tokens
        self.queue_seconds.add(timing.queue_ms / 1000)
        self.prefill_seconds.add(timing.prefill_ms / 1000)
        self.decode_seconds.add(timing.decode_ms / 1000)
        self.inference_seconds.add(inference_seconds)
        self.paused_seconds.add(timing.paused_ms / 1000)
        account = request.account
        if account.started_at is not None and account.first_token_at is not None:
            self.prefill_span_seconds.add(account.first_token_at - account.started_at)
            self.decode_span_seconds.add(now - account.first_token_at)
            self.inference_span_seconds.add(now - account.started_at)
        self.total_seconds.add(timing.total_ms / 1000)
        self.request_prompt_tokens.add(request.prompt_tokens)
        self.request_output_tokens.add(sum(answers))
        self.longest_answer_tokens.add(longest)
        self.seconds_per_token.add(inference_seconds / max(longest, 1))
        if longest > 1 and timing.ttft_ms is not None:
            self.mean_gap_seconds.add((timing.total_ms - timing.ttft_ms) / 1000 / (longest - 1))
