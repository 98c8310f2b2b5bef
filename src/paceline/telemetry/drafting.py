"""How well drafts do, in the three figures from which the simulator makes its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline.telemetry.run import StepRecord


@dataclass(frozen=True, slots=True)
class Drafting:
    acceptance: float  # the chance that a draft token is right, if those before it were
    coverage: float = 1.0  # the chance that there is a draft at all
    token_seconds: float = 0.0  # that a draft model takes to lengthen a step's drafts by a token


def drafting_in(steps: Sequence[StepRecord]) -> Drafting | None:
    drafts = [draft for step in steps for draft in step.drafts.values()]
    if not drafts:
        return None
    right = sum(accepted for _, accepted in drafts)
    wrong = sum(accepted < drafted for drafted, accepted in drafts)
    streams = sum(len(step.decode) for step in steps if not step.prefill)
    rounds = sum(max(step.drafts.values())[0] for step in steps if step.drafts)
    seconds = sum(step.draft_seconds for step in steps)
    return Drafting(
        round(right / (right + wrong), 4),
        round(len(drafts) / streams, 4),
        round(seconds / rounds, 6),
    )
