"""Says how many requests missed, why, and which one setting to change.

`misses` finds a reason for each request that missed. `causes` takes the commonest, and works out
the advice. `caveats` adds what a reader must know before trusting either.
"""

from dataclasses import replace

from paceline.telemetry.diagnosis.case import Case
from paceline.telemetry.diagnosis.causes import explain
from paceline.telemetry.diagnosis.caveats import caveats
from paceline.telemetry.run import Budget, Diagnosis, Run
from paceline.telemetry.words import plural


def diagnosed(run: Run) -> Run:
    return replace(run, summary=replace(run.summary, diagnosis=diagnose(run)))


def diagnose(run: Run, budget: Budget | None = None) -> Diagnosis:
    """A `budget` takes the place of the run's own, or of its targets."""
    case = Case(replace(run, budget=budget, knee=None) if budget else run)
    doubts = list(caveats(case))
    if not case.judged:
        return Diagnosis(cause=None, text=" ".join(["No request has finished.", *doubts]))
    # A budget allows some misses, and forbids overload. Targets are for every request.
    if not case.holds if case.has_budget else case.missed:
        found = explain(case)
        return replace(found, text=" ".join([_verdict(case), found.text, *doubts]))
    ending = doubts or ["There is nothing to change."]
    return Diagnosis(cause=None, text=" ".join([_verdict(case), *ending]))


def _verdict(case: Case) -> str:
    total, missed = len(case.judged), len(case.missed)
    goal = "the budget" if case.has_budget else "the targets"
    noun = "interactive request" if len(case.run.summary.tiers) > 1 else "request"
    if total == 1:
        return f"The only {noun} {'missed' if missed else 'met'} {goal}."
    if not missed:
        return f"{'Both' if total == 2 else f'All {total:,}'} {noun}s met {goal}."
    allowed = ", which allows that many" * (case.has_budget and case.holds)
    return f"{missed:,} of {plural(total, noun)} missed {goal}{allowed}."
