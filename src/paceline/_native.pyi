"""The types of what this package uses of kernels/python/module.cpp."""

import enum
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from paceline.records import Step

PANEL_OUTPUTS: int
GROUP_INPUTS: int
FORMAT_VERSION: int

class Format(enum.Enum):
    INT8 = 0
    BFLOAT16 = 1
    FLOAT32 = 2
    Q4_0 = 3
    Q5_0 = 4
    Q8_0 = 5
    Q4_K = 6
    Q5_K = 7
    Q6_K = 8
    IQ4_NL = 9
    IQ4_XS = 10
    MXFP4 = 11
    INT4 = 12
    INT5 = 13

class InputSamples:
    seen: int
    squares: list[float]
    def __init__(self, inputs: int, capacity: int, /) -> None: ...

class Feedback:
    def __init__(self, samples: InputSamples, input_scales: NDArray[np.float32], /) -> None: ...

class Reading:
    token: int
    logprob: float
    top: list[tuple[int, float]]
    labels: list[float]

class CacheLayout:
    block_bytes: int
    full_attention: bool
    window_tokens: int
    window_blocks: int
    state_blocks: int
    def __init__(self, mixers: Iterable[object], half: bool) -> None: ...

class ThreadPool:
    def __init__(self, threads: int, /) -> None: ...

class Decoder:
    def __init__(
        self,
        weights: object,
        cache: NDArray[np.uint8],
        half_cache: bool,
        instruction_set: str,
        threads: ThreadPool,
    ) -> None: ...
    def run(self, step: Step, /) -> list[Reading]: ...
    def pool(self, step: Step, /) -> NDArray[np.float32]: ...
    def seconds(self) -> dict[str, float]: ...

class Encoder:
    def __init__(self, weights: object, instruction_set: str, threads: ThreadPool) -> None: ...
    def pool(self, step: Step, /) -> NDArray[np.float32]: ...
    def seconds(self) -> dict[str, float]: ...

def instruction_sets() -> list[str]: ...
def panel_bytes(format: Format, inputs: int, /) -> int: ...
def pack(rows: NDArray[np.float32], format: Format, panels: NDArray[np.uint8]) -> bool: ...
def pack_rounded(
    rows: NDArray[np.float32],
    format: Format,
    panels: NDArray[np.uint8],
    input_scales: NDArray[np.float32] | None,
    feedback: Feedback | None,
) -> bool: ...
def pack_ggml(
    rows: NDArray[np.uint8], columns: int, format: Format, panels: NDArray[np.uint8]
) -> bool: ...

# For runners/cpu/mapped_file.py.
def take_lease(descriptor: int, thread_id: int, /) -> bool: ...
def holds_lease(descriptor: int, /) -> bool: ...
def release_lease(descriptor: int, /) -> None: ...
def replace_with_copy(mapping: NDArray[np.uint8], descriptor: int) -> bool: ...
