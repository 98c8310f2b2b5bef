"""Workloads, the simulator, and the runs that come out of it. Nothing here needs a model."""

from paceline.capacity.experiment import simulate
from paceline.capacity.run import Run
from paceline.capacity.traffic import Traffic

__all__ = ["Run", "Traffic", "simulate"]
