"""Settings once their defaults are filled in. `settings` has them as they were given."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

PolicyName = Literal["deadline", "continuous", "waiting-ratio", "static"]
Preset = Literal["chat", "offline"]
Quantization = Literal["int8", "int4", "none"]

DEFAULT_TTFT_SECONDS = 1.0
DEFAULT_GAP_SECONDS = 0.1
DEFAULT_QUEUE_LIMIT = 512
DRAFT_QUANTIZATION: Quantization = "int8"  # a small model loses too much in fewer bits


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """All that a scheduler reads, and so all that means something in simulation.

    A limit of None is no limit. A target of None was not given, so it may yield to a slow machine.
    """

    policy: PolicyName
    preset: Preset | None = None
    ttft: float | None = None
    gap: float | None = None
    max_num_seqs: int = 64
    kv_cache_tokens: int | None = None
    max_num_batched_tokens: int = 384
    max_model_len: int | None = None
    max_concurrent_requests: int | None = None
    waiting_served_ratio: float = 0.3
    max_waiting_tokens: int = 20
    prefix_cache: bool = True
    speculation: bool = True

    def queue_is_full(self, open_requests: int) -> bool:
        limit = self.max_concurrent_requests
        return limit is not None and open_requests >= limit

    @property
    def request_window(self) -> int:
        """How many requests a caller with a long list may keep open."""
        return self.max_concurrent_requests or DEFAULT_QUEUE_LIMIT


@dataclass(frozen=True, kw_only=True)
class EngineConfig(SchedulerConfig):
    """The same, fitted to a model and a machine."""

    device: Literal["cpu", "cuda"]
    quantization: Quantization
    threads: int
    kv_cache_tokens: int
    max_model_len: int
    draft_cache_tokens: int = 0  # of the draft model, if there is one


SCHEDULING_OPTIONS = tuple(member.name for member in fields(SchedulerConfig))

# Chat wants short steps and prompt admission; offline work wants long steps and few interruptions.
# `deadline` sizes its own steps from the targets, so for chat it needs nothing here.
_PRESETS: Mapping[tuple[Preset | None, PolicyName], Mapping[str, Any]] = {
    ("chat", "continuous"): {"max_num_batched_tokens": 96},
    ("chat", "waiting-ratio"): {"waiting_served_ratio": 0.1, "max_waiting_tokens": 5},
    ("chat", "static"): {"max_num_seqs": 8},
    ("offline", "deadline"): {"max_num_batched_tokens": 1024},
    ("offline", "continuous"): {"max_num_batched_tokens": 1024},
    ("offline", "static"): {"max_num_batched_tokens": 1024},
    ("offline", "waiting-ratio"): {
        "max_num_batched_tokens": 1024,
        "waiting_served_ratio": 1.2,
        "max_waiting_tokens": 100,
    },
}

# A GPU multiplies a few hundred tokens in the time that it takes to read the weights.
_GPU_FACTORS = {"max_num_seqs": 4, "max_num_batched_tokens": 8}


def defaults(policy: PolicyName, preset: Preset | None, on_gpu: bool) -> dict[str, Any]:
    usual = vars(SchedulerConfig(policy=policy, **_PRESETS.get((preset, policy), {})))
    scaled = {name: usual[name] * factor for name, factor in _GPU_FACTORS.items() if on_gpu}
    return usual | scaled
