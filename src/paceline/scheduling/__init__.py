"""Decides what each step computes. No tensors, clock, threads or I/O: times are seconds, passed in.

Read `scheduler` first, then `batch` (how a step is packed), `policies` and `deadline` (in what
order), and `blocks` (where saved work lives).
"""

from paceline.scheduling.batch import PlannedStep
from paceline.scheduling.cost import Sample, StepCost, Work, is_decode
from paceline.scheduling.explain import explain_policy
from paceline.scheduling.request import Request, Sequence
from paceline.scheduling.scheduler import Load, Scheduler
from paceline.scheduling.targets import Targets

__all__ = [
    "Load",
    "PlannedStep",
    "Request",
    "Sample",
    "Scheduler",
    "Sequence",
    "StepCost",
    "Targets",
    "Work",
    "explain_policy",
    "is_decode",
]
