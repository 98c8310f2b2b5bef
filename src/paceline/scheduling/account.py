"""Where a request's time went, and how much of its prompt it did not have to compute."""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil

from paceline.config import DEFAULT_GAP_SECONDS
from paceline.records import Limit, Timing


@dataclass(slots=True)
class Account:
    """The scheduler writes it. Replies, metrics and run files are all made from it."""

    started_at: float | None = None  # when its first step began
    first_token_at: float | None = None
    ended_at: float | None = None
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    paused_seconds: float = 0.0  # in other requests' steps, from its own first step on
    other_models_seconds: float = 0.0  # in their steps, whether it was queued or paused
    load_seconds: float = 0.0  # while its model was not in memory, likewise
    max_gap: float = 0.0
    preemptions: int = 0
    missed_steps: Counter[Limit] = field(default_factory=Counter)  # by the limit that held it
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prompt_reached: int = 0  # by the furthest of its sequences
    _branch_reached: dict[int, int] = field(default_factory=dict)
    _busy_until: float = 0.0  # the scheduler's busy time at the end of its latest step

    def add_step(self, start: float, seconds: float, busy_until: float, decoding: bool) -> None:
        """`busy_until` is the sum of all steps so far, this one included."""
        if self.started_at is None:
            self.started_at, self._busy_until = start, busy_until - seconds
        elif busy_until == self._busy_until:
            return  # another of its sequences is in the same step
        self.paused_seconds += busy_until - seconds - self._busy_until
        self._busy_until = busy_until
        if decoding:
            self.decode_seconds += seconds
        else:
            self.prefill_seconds += seconds

    def add_chunk(self, start: int, end: int, common_tokens: int, branch: int, tokens: int) -> None:
        """Whatever a chunk skips, that no sibling had computed, came from the prefix cache.

        The chunk's prompt has `tokens`, of which the first `common_tokens` are in every branch.
        """
        self.cached_tokens += max(0, min(start, common_tokens) - self.prompt_reached)
        self.prompt_reached = max(self.prompt_reached, end)
        reached = self._branch_reached.get(branch, common_tokens)
        self.cached_tokens += max(0, min(start, tokens) - reached)
        self._branch_reached[branch] = max(reached, end)

    def close(self, now: float, busy_until: float) -> None:
        self.ended_at = now
        if self.started_at is not None:
            paused_seconds = self.paused_seconds + busy_until - self._busy_until
            self.paused_seconds = max(0.0, round(paused_seconds, 7))

    @property
    def waited_for(self) -> Limit | None:
        """The limit that kept it out of the most steps.

        Steps, not seconds: while the requests ahead take long steps to read their prompts, one
        that has no seat to go to is not waiting for the step budget. While its model is not
        loaded there are no steps, so that time counts as those of a usual stream.
        """
        steps = dict(self.missed_steps)
        if self.load_seconds:
            meanwhile = ceil(self.load_seconds / DEFAULT_GAP_SECONDS)
            steps["loading"] = steps.get("loading", 0) + meanwhile
        return max(steps, key=steps.__getitem__, default=None)

    def timing(self, received: float, arrival: float, now: float) -> Timing:
        """Of an ended request, which was `received` some time before its `arrival` in the queue."""
        assert self.ended_at is not None
        started_at = self.ended_at if self.started_at is None else self.started_at
        parts = (
            started_at - arrival,
            self.prefill_seconds,
            self.decode_seconds,
            self.paused_seconds,
        )
        queue_ms, prefill_ms, decode_ms, paused_ms = (1000 * max(0.0, part) for part in parts)
        accounted_ms = queue_ms + prefill_ms + decode_ms + paused_ms
        total_ms = max(accounted_ms, 1000 * (now - received))
        first_token_at = self.first_token_at
        return Timing(
            queue_ms=queue_ms,
            prefill_ms=prefill_ms,
            decode_ms=decode_ms,
            paused_ms=paused_ms,
            other_ms=total_ms - accounted_ms,
            total_ms=total_ms,
            ttft_ms=None if first_token_at is None else 1000 * (first_token_at - received),
            preemptions=self.preemptions,
            waited_for=self.waited_for,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
            other_models_ms=1000 * self.other_models_seconds,
            load_ms=1000 * self.load_seconds,
        )
