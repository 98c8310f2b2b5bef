"""What makes a verdict mean less than it seems to."""

from collections.abc import Iterator

from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS
from paceline.telemetry.diagnosis.case import Case
from paceline.telemetry.diagnosis.misses import NOTABLE_CPU_TAKEN
from paceline.telemetry.run import Budget
from paceline.telemetry.words import flag, percent, plural, seconds, target

NOTABLE_COST_OF_GAP = 0.1  # of the throughput
_NOTABLE_WAIT = 0.2  # of the time that requests took


def caveats(case: Case) -> Iterator[str]:
    if case.service.overloaded and not case.missed and not case.has_budget:
        yield "But the queue is growing, so at this rate later ones would miss."
    if late := _open_and_late(case):
        limit = seconds(case.goal.ttft)
        first = "answer" if case.run.answers_at_once else "first token"
        yield f"Not yet counted: {plural(late, 'request')} with no {first} after {limit}."
    if case.judged and (relaxed := case.run.relaxed_targets):
        in_force = ", ".join(f"{flag(name)} {target(limit)}" for name, limit in relaxed.items())
        usual = Budget(
            ttft=DEFAULT_TTFT_SECONDS if "ttft" in relaxed else case.goal.ttft,
            gap=DEFAULT_GAP_SECONDS if "gap" in relaxed else case.goal.gap,
        )
        met = percent(usual.share_inside(case.judged))
        yield (
            f"The targets were relaxed, because steps are too slow for the defaults, which {met} "
            f"of requests met; in force: {in_force}."
        )
    if (taken := case.summary.cpu_taken or 0) >= NOTABLE_CPU_TAKEN:
        yield f"Other processes took the CPU for {taken:.0%} of the time that steps wanted it."
    if case.missed and (share := case.share_lost_to("other_models")) >= _NOTABLE_WAIT:
        yield f"Requests spent {share:.0%} of their time waiting for other models' steps."
    if case.missed and (share := case.share_lost_to("loading")) >= _NOTABLE_WAIT:
        yield f"Requests spent {share:.0%} of their time waiting for the model to be loaded."
    if (share := case.cost_of_gap) >= NOTABLE_COST_OF_GAP:
        gap = target(case.settings["gap"])
        yield f"Keeping --gap {gap} costs about {share:.0%} of the throughput."


def _open_and_late(case: Case) -> int:
    """A live summary has only what has ended, which flatters a server that is stuck."""
    now, limit = case.run.about.get("now"), case.goal.ttft
    if not (now and limit):
        return 0
    waiting = (r for r in case.run.open or () if r.ttft is None and r.service_tier != "flex")
    return sum(now - request.arrival > limit for request in waiting)
