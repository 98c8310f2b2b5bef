"""The latency targets: those that were given, or defaults that follow this machine's speed."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS, SchedulerConfig
from paceline.records import BLOCK_TOKENS
from paceline.scheduling.cost import StepCost
from paceline.scheduling.work import Work

PLANNED_SHARE = 0.8
"""How much of the gap a step is planned to take. The rest absorbs the cost model's error."""

MOST_OVERHEAD = 0.125
"""A default target grows until a step spends no more than this share of its time on overhead."""

TYPICAL_PROMPT_TOKENS = 128
TYPICAL_ANSWER_TOKENS = 128

_TYPICAL_PROMPT = Work().with_chunk(0, TYPICAL_PROMPT_TOKENS)
_SMALLEST_MIXED_STEP = Work().with_decodes(1, 1).with_chunk(0, 1)
_SMALL_MIXED_STEP = Work().with_decodes(1, TYPICAL_PROMPT_TOKENS).with_chunk(0, BLOCK_TOKENS)


@dataclass(frozen=True, slots=True)
class Targets:
    """Seconds to the first token, and between tokens."""

    ttft: float
    gap: float

    @classmethod
    def in_force(cls, config: SchedulerConfig, cost: StepCost) -> Self:
        """A default grows to what light work takes, and shrinks again if the machine speeds up."""
        step_seconds = shortest_useful_step(config, cost)
        ttft = 2 * max(cost.seconds(_TYPICAL_PROMPT), step_seconds)
        return cls(
            ttft=config.ttft or max(DEFAULT_TTFT_SECONDS, round(ttft, 2)),
            gap=config.gap or max(DEFAULT_GAP_SECONDS, round(step_seconds / PLANNED_SHARE, 3)),
        )


class StepLimits(NamedTuple):
    """How long the targets let a step take, in seconds."""

    beside_streams: float
    quiet: float  # with no streams; it leaves half of `--ttft` to a request that just misses it
    keeps_gap: bool  # whether `beside_streams` holds however long the queue grows


def step_limits(config: SchedulerConfig, cost: StepCost, targets: Targets) -> StepLimits:
    """A gap that was given is kept, unless no prompt could ever join a stream within it. Keeping
    to that would serve one request at a time, and still miss."""
    shortest, planned = shortest_useful_step(config, cost), PLANNED_SHARE * targets.gap
    quiet = math.inf if config.preset == "offline" else max(targets.ttft / 2, shortest)
    if config.gap and cost.seconds(_SMALLEST_MIXED_STEP) <= planned:
        return StepLimits(planned, quiet, keeps_gap=True)
    ignored = config.preset == "offline" and not config.gap
    return StepLimits(math.inf if ignored else max(planned, shortest), quiet, keeps_gap=False)


def shortest_useful_step(config: SchedulerConfig, cost: StepCost) -> float:
    """One that has a little prompt work beside a stream, and is not mostly overhead."""
    full = cost.overhead(0) + max(
        cost.weight_read, cost.prompt_token * config.max_num_batched_tokens
    )
    return max(cost.seconds(_SMALL_MIXED_STEP), min(cost.overhead(0) / MOST_OVERHEAD, full))
