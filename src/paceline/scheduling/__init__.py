"""Decides what each step computes. No tensors, clock, threads or I/O: times are seconds, passed in.

Read `scheduler` first. `policies` choose the order that it follows, and `memory` is the paged KV
cache with its prefix cache.
"""

from paceline.scheduling.cost import Sample, Sparsity, StepCost
from paceline.scheduling.explain import explain_policy
from paceline.scheduling.request import Request, Sequence, Status
from paceline.scheduling.scheduler import Load, Scheduler
from paceline.scheduling.step import PlannedStep
from paceline.scheduling.targets import Targets
from paceline.scheduling.work import Work, is_decode

__all__ = [
    "Load",
    "PlannedStep",
    "Request",
    "Sample",
    "Scheduler",
    "Sequence",
    "Sparsity",
    "Status",
    "StepCost",
    "Targets",
    "Work",
    "explain_policy",
    "is_decode",
]
