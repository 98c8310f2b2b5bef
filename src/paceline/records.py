"""Plain data that crosses the seams between the scheduler, the runners and whoever drives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

BLOCK_TOKENS = 16
"""Positions in one block of the KV cache."""

Limit = Literal["seats", "memory", "step_budget", "policy", "other_model", "loading"]
"""What can keep a request out of a step. The last two need a server with several models."""

Absence = Literal["step_budget", "policy", "shared_prefix", "grammar"]
"""Why a request that has a seat got no row in a step."""


@dataclass(frozen=True)
class NoRoom:
    """The request that was next to be admitted, and did not fit in the cache."""

    id: str
    needs_tokens: int  # in whole blocks: its prompt, and any answer so far
    free_tokens: int
    was_preempted: bool


@dataclass(frozen=True, slots=True)
class Pooled:
    """How to read a sequence that ends in a vector, and not in a token."""

    first: int = 0  # the tokens before this one are a prompt that is left out of the pooling
    second_text: int | None = None  # where the tokens of the second type begin


@dataclass(frozen=True, slots=True)
class Draw:
    """How one sequence picks its tokens. The defaults are greedy.

    The random number for a token depends on `seed`, `choice` and the token's position alone, so
    neither company nor recomputation can change it.
    """

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # unsigned, 64 bits
    choice: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # TGI's meaning: a token's frequency is its share of prompt and answer, and not its count in
    # the answer. It is never used with a presence penalty.
    frequency_as_share: bool = False
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    labels: tuple[int, ...] = ()  # tokens whose logprobs are reported whatever is picked
    pooled: Pooled | None = None  # for a model that embeds or reranks, which picks nothing


@dataclass(frozen=True, slots=True)
class CacheScope:
    """Who may reuse a request's cached work. A cache hit shows in `cached_tokens` and in the time
    to the first token, so whoever shares it can test a guess at the prompt."""

    user: str | None = None  # other users share only the first `system_tokens`
    salt: str | None = None  # other salts share nothing
    system_tokens: int = 0  # the leading system message and the tools

    def owner(self, tokens: int) -> tuple[str | None, str | None]:
        """Two prompts that start with the same `tokens` share them if this is equal too."""
        return self.salt, self.user if tokens > self.system_tokens else None


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """What a model keeps for a sequence. Every kind of memory is cut into blocks of one size, so
    that all kinds draw on one pool. The defaults are those of a model with full attention alone."""

    full_attention: bool = True  # whether some layers keep every position, in one block for 16
    window_tokens: int = 0  # the longest sliding window, which includes the token itself
    window_blocks: int = 0  # that the sliding layers need for 16 positions
    state_blocks: int = 0  # that the state of the recurrent layers needs, whatever the length

    @property
    def is_empty(self) -> bool:
        """As an encoder's is. With nothing to go on from, a sequence is computed in one step."""
        return self == NO_CACHE


FULL_ATTENTION = CacheLayout()
NO_CACHE = CacheLayout(full_attention=False)


@dataclass(slots=True)
class Window:
    """The sliding layers' blocks: `CacheLayout.window_blocks` for each 16 positions."""

    start: int  # the first position that they hold, a multiple of BLOCK_TOKENS
    blocks: list[int]


@dataclass(slots=True)
class Recurrence:
    """Where a row finds the recurrent layers' state, and where it leaves it.

    `source` is only read, unless it is also the last of the targets. No other row reads a target.
    """

    source: Sequence[int]  # the state after `Row.start` tokens; empty at the start of a sequence
    targets: list[tuple[int, Sequence[int]]]  # (tokens, blocks for the state after them), in order


@dataclass(slots=True)
class Row:
    """One sequence's part in a step: compute `tokens[start : start + count]`.

    `tokens` and `blocks` are the sequence's own lists, lent for the step, so that planning copies
    nothing. Position p lives in slot `p % BLOCK_TOKENS` of `blocks[p // BLOCK_TOKENS]`.
    """

    sequence_id: int
    tokens: list[int]
    prompt_tokens: int  # how many of `tokens` are the prompt
    start: int
    count: int
    blocks: list[int]
    readout: Draw | None  # None for a chunk that stops short of the sequence's end
    allowed: bytes | None = None  # the draw may pick token t if bit t % 8 of byte t // 8 is set
    prompt_logprobs: int | None = None  # score the prompt too, with this many alternatives
    window: Window | None = None  # reaches back to every position that the row's tokens can see
    recurrence: Recurrence | None = None
    drafts: Sequence[int] = ()  # guesses at the next tokens; each is computed too, and has a draw
    draft_allowed: Sequence[bytes] = ()  # if the row has a mask: those of the drafts' draws


@dataclass(slots=True)
class Step:
    """One pass of the model. The (source, target) block copies are made before any row runs."""

    rows: list[Row]
    copies: list[tuple[int, int]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Logprobs:
    """The model's own log-probabilities at one position, before penalties and temperature."""

    chosen: float
    top: tuple[tuple[int, float], ...]  # (token, logprob), likeliest first
    labels: tuple[float, ...] = ()  # in the order of `Draw.labels`


@dataclass(slots=True)
class StepResult:
    """What a step produced, by sequence id.

    A runner fills `tokens` and `logprobs`: a row's sample, and one more for each draft token that
    was accepted, which is while it equals the sample before it. Whoever knows where answers end
    (the engine from end tokens and stop strings, the simulator from its workload) cuts `tokens`
    there, and adds those sequences to `stopped`.
    """

    tokens: dict[int, list[int]]
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    stopped: set[int] = field(default_factory=set)
    # For the prompt's tokens from `start + 1` to `start + count`: each follows one of the row's.
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
    vectors: "dict[int, NDArray[np.float32]]" = field(default_factory=dict)  # in place of tokens


@dataclass(frozen=True, slots=True)
class Timing:
    """Where a request's time went. The first five fields add up to `total_ms`."""

    queue_ms: float  # waiting for its first step
    prefill_ms: float  # in steps that computed its prompt
    decode_ms: float  # in steps that extended its answer
    paused_ms: float  # admitted but left out of steps, preemption included
    other_ms: float  # parsing, tokenising, planning and replying
    total_ms: float
    ttft_ms: float | None
    preemptions: int
    waited_for: Limit | None  # what held it longest
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those, the ones that each saved a step
    # Parts of `queue_ms` and `paused_ms`, on a server with several models.
    other_models_ms: float = 0.0  # in their steps
    load_ms: float = 0.0  # while its own model's weights were not in memory
