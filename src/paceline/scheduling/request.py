"""A request, and the sequences that it owns."""

from collections import abc
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from paceline.records import CacheScope, Draw, Timing, Window
from paceline.scheduling.account import Account

Outcome = Literal["finished", "aborted", "failed"]


@dataclass(eq=False, slots=True)
class Request:
    """What a client asked for: one sequence for each draw.

    `prompt` is copied into a list only once a sequence is admitted, so a simulator may pass a
    `range`. It may also set `cacheable_tokens` to how much of the start anyone else could share.
    """

    id: str
    prompt: abc.Sequence[int]
    draws: list[Draw]
    max_tokens: int  # cut, when the request is added, to what fits after its shortest prompt
    arrival: float  # in the queue
    intake_seconds: float = 0.0  # before that: reading, checking and tokenising
    background: bool = False
    scope: CacheScope = field(default_factory=CacheScope)
    cacheable_tokens: int | None = None
    # Different ends for the prompt. If there are any, each takes an equal run of the draws.
    branches: abc.Sequence[abc.Sequence[int]] = ()
    is_decision: bool = False  # its branches are questions or texts, and are answered all together
    prompt_logprobs: int | None = None  # score the prompt too, with this many alternatives

    # The scheduler fills these in.
    sequences: list["Sequence"] = field(init=False, default_factory=list)
    shared_tokens: int = field(init=False, default=0)  # the start that its sequences compute once
    account: Account = field(init=False, default_factory=Account)
    outcome: Outcome | None = field(init=False, default=None)

    def timing(self, now: float) -> Timing:
        return self.account.timing(self.arrival - self.intake_seconds, self.arrival, now)

    @property
    def is_pooled(self) -> bool:
        """Whether its branches are texts that each end in a vector."""
        return bool(self.draws and self.draws[0].pooled)

    @property
    def prompt_tokens(self) -> int:
        """What is shared counts once."""
        return len(self.prompt) + sum(map(len, self.branches))

    @property
    def longest_prompt_tokens(self) -> int:
        return len(self.prompt) + max(map(len, self.branches), default=0)


class Status(Enum):
    WAITING = auto()  # in the queue, with no blocks: it is new, or it was preempted
    PREFILLING = auto()  # running, and computing its prompt, or recomputing after a preemption
    DECODING = auto()  # running, with only its newest token left to compute
    FINISHED = auto()


@dataclass(slots=True)
class States:
    """The blocks of a running sequence's recurrent states. Between steps it has just one."""

    at: dict[int, list[int]]  # by the number of tokens that each comes after
    blank: list[list[int]]  # for the states that its next row writes
    owned: bool = False  # whether it may overwrite the one at `computed`, which a snapshot is not
    rolling: int = 0  # where its latest rolling snapshot is


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens, and a count of those that have left their mark in its blocks.

    Prefill, a chunk of it, decoding, a cache hit and recomputation all just move that count.
    """

    id: int  # unique in its scheduler; the lower, the older
    request: Request = field(repr=False)
    index: int  # in `request.sequences`
    prompt: abc.Sequence[int] = field(repr=False)
    max_length: int  # of its prompt and answer
    background: bool  # as its request, until it is promoted
    queued_at: float  # when it arrived, or was promoted
    status: Status = Status.WAITING
    tokens: list[int] = field(default_factory=list, repr=False)  # empty until it is first admitted
    computed: int = 0  # while it waits: what the prefix cache held when it joined the queue
    blocks: list[int] = field(default_factory=list)  # of the layers with full attention
    window: Window | None = None
    states: States | None = None
    parts_at: int = 0  # from the prompts in the cache when it was admitted
    block_hashes: list[bytes] = field(default_factory=list, repr=False)  # as far as yet needed
    awaiting_mask: bool = False  # it sits out steps while a worker follows its grammar
    last_token_at: float | None = None
    finish_reason: Literal["stop", "length"] | None = None

    @property
    def user(self) -> str | None:
        return self.request.scope.user

    @property
    def length(self) -> int:
        return len(self.tokens) or len(self.prompt)

    @property
    def output_tokens(self) -> int:
        return self.length - len(self.prompt)

    @property
    def prompt_logprobs(self) -> int | None:
        """A prompt is scored once, and not again when it is recomputed for a later token."""
        return self.request.prompt_logprobs if self.last_token_at is None else None

    @property
    def expected_start(self) -> int:
        """Where its next row will start, as far as can be told without looking in the cache."""
        request = self.request
        if not request.shared_tokens or request.prompt_logprobs is not None:
            return self.computed  # it has no siblings, or each scores the whole prompt
        return max(self.computed, min(request.shared_tokens, request.account.prompt_reached))
