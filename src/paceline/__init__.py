"""A fast language-model server for your own machine, which says where the time went.

Only the names in `__all__` are public. Each is imported on first use, so that a command that needs
no model loads none of the code for one.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paceline.api import LLM
    from paceline.capacity.simulation.experiment import simulate
    from paceline.capacity.workloads.traffic import Traffic
    from paceline.engine.inputs.params import SamplingParams
    from paceline.engine.outputs import Choice, Completion, Delta, ToolCall
    from paceline.errors import InvalidRequest, PacelineError
    from paceline.records import Logprobs, Timing
    from paceline.telemetry.run import Run

__all__ = [
    "LLM",
    "Choice",
    "Completion",
    "Delta",
    "InvalidRequest",
    "Logprobs",
    "PacelineError",
    "Run",
    "SamplingParams",
    "Timing",
    "ToolCall",
    "Traffic",
    "simulate",
]

_HOMES = {
    "api": ("LLM",),
    "capacity.simulation.experiment": ("simulate",),
    "capacity.workloads.traffic": ("Traffic",),
    "engine.outputs": ("Choice", "Completion", "Delta", "ToolCall"),
    "engine.inputs.params": ("SamplingParams",),
    "errors": ("InvalidRequest", "PacelineError"),
    "records": ("Logprobs", "Timing"),
    "telemetry.run": ("Run",),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"paceline.{module}"), name)
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
