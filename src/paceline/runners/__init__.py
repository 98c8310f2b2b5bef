"""A step in, tokens out. A runner holds the weights and the KV cache, and knows no requests."""

from typing import Protocol

from paceline.models import Model
from paceline.records import Step, StepResult
from paceline.runners.cpu import CpuRunner, cache_bytes_per_token
from paceline.settings import Settings

__all__ = ["Runner", "cache_bytes_per_token", "open_runner"]


class Runner(Protocol):
    device: str
    instruction_set: str

    def run(self, step: Step) -> StepResult:
        """Compute the step's rows into their blocks, and pick a token for each with a readout."""

    def seconds(self) -> dict[str, float]:
        """The time that all steps so far spent in each kind of work."""

    def close(self) -> None:
        """Give back the threads and the memory."""


def open_runner(model: Model, settings: Settings) -> Runner:
    """Load a model onto its device. The settings must name threads, quantization and cache."""
    assert settings.threads and settings.quantization and settings.kv_cache_tokens
    return CpuRunner(model, settings.quantization, settings.kv_cache_tokens, settings.threads)
