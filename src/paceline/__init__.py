"""A fast language-model server for your own machine, which says where the time went.

Only the names in `__all__` are public. Each is imported on first use, so that a command that needs
no model loads none of the code for one.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paceline.api import LLM
    from paceline.capacity import Run, Traffic, simulate
    from paceline.engine.inputs.params import SamplingParams
    from paceline.engine.outputs import Choice, Completion, Delta
    from paceline.errors import InvalidRequest, PacelineError
    from paceline.records import Logprobs, Timing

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
    "Traffic",
    "simulate",
]

_HOMES = {
    "api": ("LLM",),
    "capacity": ("Run", "Traffic", "simulate"),
    "engine.outputs": ("Choice", "Completion", "Delta"),
    "engine.inputs.params": ("SamplingParams",),
    "errors": ("InvalidRequest", "PacelineError"),
    "records": ("Logprobs", "Timing"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"paceline.{module}"), name)
    raise AttributeError(f"module 'paceline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
