"""Workloads, the simulator, and the runs that come out of it. Nothing here needs a model."""

from paceline.capacity.simulation.experiment import simulate
from paceline.capacity.workloads.traffic import Traffic
from paceline.telemetry.run import Run

__all__ = ["Run", "Traffic", "simulate"]
