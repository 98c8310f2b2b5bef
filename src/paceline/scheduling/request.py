"""A request, the sequences that it owns, and the record of where its time went."""

from collections import Counter, abc
from dataclasses import dataclass, field
from typing import Literal

from paceline.records import Draw, Limit, Timing


@dataclass(eq=False, slots=True)
class Request:
    """What a client asked for: one sequence for each draw. The scheduler fills in the rest.

    `prompt` is copied into a list only once a sequence has a seat, so a simulator may pass a
    `range`. It may also set `cacheable_tokens` to how much of the start anyone else could share.
    """

    id: str
    prompt: abc.Sequence[int]
    draws: list[Draw]
    max_tokens: int  # clamped, when the request is added, to the room after its shortest prompt
    arrival: float
    background: bool = False
    user: str | None = None
    cacheable_tokens: int | None = None
    # Different ends for the prompt. If there are any, each takes an equal run of the draws.
    branches: abc.Sequence[abc.Sequence[int]] = ()
    prompt_logprobs: int | None = None  # score the prompt too, with this many alternatives

    sequences: list["Sequence"] = field(init=False, default_factory=list)
    outcome: Literal["finished", "aborted", "failed"] | None = field(init=False, default=None)
    started_at: float | None = field(init=False, default=None)  # when its first step began
    first_token_at: float | None = field(init=False, default=None)
    ended_at: float | None = field(init=False, default=None)
    prefill_seconds: float = field(init=False, default=0.0)
    decode_seconds: float = field(init=False, default=0.0)
    paused_seconds: float = field(init=False, default=0.0)  # known once it has ended
    cached_tokens: int = field(init=False, default=0)  # prompt tokens that it never computed
    preemptions: int = field(init=False, default=0)
    missed_steps: Counter[Limit] = field(init=False, default_factory=Counter)  # by what held it

    # The scheduler's own marks.
    prompt_reached: int = field(init=False, default=0)  # by the furthest of its sequences
    last_step: int = field(init=False, default=-1)
    busy_seconds_at_start: float = field(init=False, default=0.0)

    @property
    def prompt_tokens(self) -> int:
        """What is shared counts once."""
        return len(self.prompt) + sum(map(len, self.branches))

    @property
    def longest_prompt_tokens(self) -> int:
        return len(self.prompt) + max(map(len, self.branches), default=0)

    @property
    def waited_for(self) -> Limit | None:
        """The limit that kept it out of the most steps.

        Steps, not seconds: while the requests ahead take long steps to read their prompts, one
        that has no seat to go to is not waiting for the step budget.
        """
        return max(self.missed_steps, key=self.missed_steps.__getitem__, default=None)

    def timing(self, now: float, received: float | None = None) -> Timing:
        """Account for an ended request's time, from when it was `received` (else its arrival)."""
        assert self.ended_at is not None
        received = self.arrival if received is None else received
        started_at = self.ended_at if self.started_at is None else self.started_at
        parts = (
            started_at - self.arrival,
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
        )


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens, and a count of those already computed.

    Prefill, a chunk of it, decoding, a cache hit and recomputation all just move that count.
    """

    id: int  # unique in its scheduler; the lower, the older
    request: Request = field(repr=False)
    index: int  # in `request.sequences`
    prompt: abc.Sequence[int] = field(repr=False)
    draw: Draw
    background: bool  # as its request, until a policy promotes it
    shared_tokens: int  # how much of its start it has in common with its siblings
    prompt_tokens: int
    tokens: list[int] = field(default_factory=list, repr=False)  # empty until it is first seated
    computed: int = 0  # counts the tokens of a planned step, too
    blocks: list[int] = field(default_factory=list)  # empty unless it has a seat
    streaming: bool = False  # seated, with only its newest token left to compute
    finish_reason: Literal["stop", "length"] | None = None
    max_length: int = 0  # of its prompt and answer
    scoring: int | None = None  # its request's `prompt_logprobs`, until its prompt is done
    ready: bool = True  # its driver clears this while it prepares the next draw

    # For the prefix cache.
    cacheable_tokens: int = 0
    salt: bytes = b""  # only sequences with equal salt share blocks
    keys: list[bytes] = field(default_factory=list, repr=False)  # of its first full blocks
    cached_on_arrival: int = 0
    counted_to: int = 0  # how far its branch is counted in its request's `cached_tokens`

    # The scheduler's tally of held steps when it last joined the queue.
    queued_at: dict[Limit, int] = field(default_factory=dict, repr=False)

    @property
    def length(self) -> int:
        return len(self.tokens) or self.prompt_tokens

    @property
    def output_tokens(self) -> int:
        return self.length - self.prompt_tokens

    @property
    def expected_start(self) -> int:
        """Where its next row will start, as far as can be told without looking in the cache."""
        own = self.computed if self.blocks else self.cached_on_arrival
        return max(own, min(self.shared_tokens, self.request.prompt_reached))

    @property
    def expected_tokens(self) -> int:
        """How many tokens stand between it and its next one."""
        return self.length - self.expected_start
