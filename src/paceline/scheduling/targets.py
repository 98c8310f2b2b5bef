"""The latency targets: those that were given, or defaults that this machine can meet."""

import math
from dataclasses import dataclass
from typing import Self

from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS, SchedulerConfig
from paceline.records import BLOCK_TOKENS
from paceline.scheduling.cost import StepCost, Work

PLANNED_SHARE = 0.8
"""How much of the gap a step is planned to take. The rest absorbs the cost model's error."""

TYPICAL_PROMPT_TOKENS = 128

SMALL_MIXED_STEP = Work().with_decodes(1, TYPICAL_PROMPT_TOKENS).with_chunk(0, BLOCK_TOKENS)
"""One stream and a little prompt work. A gap with no room for this is not worth keeping."""


@dataclass(frozen=True, slots=True)
class Targets:
    """Seconds to the first token, and between tokens."""

    ttft: float
    gap: float

    @classmethod
    def choose(cls, config: SchedulerConfig, cost: StepCost) -> Self:
        """A default that light work would already miss becomes twice the time of that work."""
        prompt_seconds = cost.seconds(Work().with_chunk(0, TYPICAL_PROMPT_TOKENS))
        return cls(
            ttft=config.ttft or _attainable(DEFAULT_TTFT_SECONDS, prompt_seconds),
            gap=config.gap or _attainable(DEFAULT_GAP_SECONDS, cost.seconds(SMALL_MIXED_STEP)),
        )


def _attainable(default: float, light_work_seconds: float) -> float:
    if light_work_seconds <= PLANNED_SHARE * default:
        return default
    return round(math.ceil(2 * light_work_seconds / default) * default, 9)
