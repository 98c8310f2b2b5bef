"""A step in, tokens out. A runner holds the weights and the KV cache, and knows no requests."""

from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from paceline._native import ThreadPool
from paceline.config import DRAFT_QUANTIZATION, EngineConfig, Quantization, SchedulerConfig
from paceline.models import Model, ModelDescription
from paceline.models.rope import for_context
from paceline.records import CacheLayout, Step, StepResult
from paceline.runners.cpu import runner as cpu_runner
from paceline.runners.cpu.formats import EXACT_TYPES, INT4_SOURCE_TYPES
from paceline.runners.cpu.packing import bytes_per_weight, packed_bytes, packing_bytes
from paceline.runners.cpu.runner import cache_layout
from paceline.runners.gpu.choice import choose_device

if TYPE_CHECKING:
    from paceline.runners.gpu.runner import GpuRunner

__all__ = [
    "EXACT_TYPES",
    "INT4_SOURCE_TYPES",
    "Runner",
    "ThreadPool",
    "bytes_per_weight",
    "cache_bytes_per_token",
    "cache_layout",
    "choose_device",
    "open_cpu_runner",
    "open_draft_runner",
    "open_gpu_runner",
    "packed_bytes",
    "packing_bytes",
]


class Runner(Protocol):
    device: str
    instruction_set: str  # or the GPU's name
    layout: CacheLayout

    def run(self, step: Step) -> StepResult:
        """Compute the step's rows into their blocks, and pick a token for each with a readout."""

    def seconds(self) -> dict[str, float]:
        """The time that all steps so far spent in each kind of work."""

    def close(self) -> None:
        """Give back the threads and the memory."""


def cache_bytes_per_token(
    model: ModelDescription, quantization: Quantization, device: str = "cpu"
) -> int:
    if device == "cuda":
        bfloat16_bytes = 2
        return (
            sum(2 * mixer.kv_heads * mixer.head_dim for mixer in model.attentions) * bfloat16_bytes
        )
    return cpu_runner.cache_bytes_per_token(model, quantization)


def open_cpu_runner(model: Model, config: EngineConfig, pool: ThreadPool | None = None) -> Runner:
    model, tokens = _for_context(model, config), config.kv_cache_tokens
    return cpu_runner.CpuRunner(model, config.quantization, tokens, config.threads, pool)


def open_draft_runner(model: Model, config: EngineConfig, beside: Runner) -> Runner:
    assert isinstance(beside, cpu_runner.CpuRunner)
    model, tokens = _for_context(model, config), config.draft_cache_tokens
    return cpu_runner.CpuRunner(model, DRAFT_QUANTIZATION, tokens, config.threads, beside.pool)


def open_gpu_runner(model: Model, config: SchedulerConfig) -> "GpuRunner":
    """A runner that has its weights, and has yet to be given a cache."""
    from paceline.runners.gpu.runner import GpuRunner  # imports PyTorch, which takes seconds

    with model.identity.unchanged():
        runner = GpuRunner(_for_context(model, config), config)
    runner.check_kernels()
    return runner


def _for_context(model: Model, config: SchedulerConfig) -> Model:
    tokens = config.max_model_len or model.description.context_tokens
    return replace(model, description=for_context(model.description, tokens))
