"""Runs steps on the native kernels: one call a step, without the GIL."""

import os
from collections.abc import Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from paceline import _native
from paceline.config import Quantization
from paceline.errors import PacelineError
from paceline.models import Model, ModelDescription
from paceline.records import BLOCK_TOKENS, NO_CACHE, CacheLayout, Logprobs, Step, StepResult
from paceline.runners.cpu.memory import reserve
from paceline.runners.cpu.packing import packed_weights


def cache_bytes_per_token(description: ModelDescription, quantization: Quantization) -> int:
    """A sixteenth of a block, of whichever kind."""
    if description.encoder:
        return 0
    return _native_layout(description, quantization).block_bytes // BLOCK_TOKENS


def cache_layout(description: ModelDescription, quantization: Quantization) -> CacheLayout:
    if description.encoder:
        return NO_CACHE
    layout = _native_layout(description, quantization)
    return CacheLayout(
        layout.full_attention, layout.window_tokens, layout.window_blocks, layout.state_blocks
    )


def _native_layout(
    description: ModelDescription, quantization: Quantization
) -> _native.CacheLayout:
    """Keys and values have 16 bits beside quantized weights, and float32 otherwise."""
    return _native.CacheLayout(description.mixers, half=quantization != "none")


def _instruction_set() -> str:
    supported = _native.instruction_sets()
    wanted = os.environ.get("PACELINE_INSTRUCTION_SET") or supported[0]
    if wanted not in supported:
        raise PacelineError(
            f"PACELINE_INSTRUCTION_SET is {wanted!r}, but this CPU has only {', '.join(supported)}"
        )
    return wanted


class CpuRunner:
    device = "cpu"

    def __init__(
        self,
        model: Model,
        quantization: Quantization,
        cache_tokens: int,
        threads: int,
        pool: _native.ThreadPool | None = None,
    ) -> None:
        """Runners that are given one `pool` must take turns."""
        self.instruction_set = _instruction_set()
        self.layout = cache_layout(model.description, quantization)
        token_bytes = cache_bytes_per_token(model.description, quantization)
        blocks = -(-cache_tokens // BLOCK_TOKENS)
        weights = packed_weights(model, quantization, threads)
        self._weights_in_use = weights.memory.in_use
        self.pool = pool or _native.ThreadPool(threads)
        self._embeds = model.description.pooling is not None
        self._network: _native.Decoder | _native.Encoder
        if model.description.encoder:
            self._network = _native.Encoder(weights, self.instruction_set, self.pool)
            return
        self._network = _native.Decoder(
            weights,
            cache=reserve(blocks * BLOCK_TOKENS * token_bytes, "the KV cache (--kv-cache-tokens)"),
            half_cache=quantization != "none",
            instruction_set=self.instruction_set,
            threads=self.pool,
        )

    def run(self, step: Step) -> StepResult:
        with self._weights_in_use():
            if self._embeds or isinstance(self._network, _native.Encoder):
                return _pooled(step, self._network.pool(step))
            readings = iter(self._network.run(step))
        result = StepResult({})
        for row in step.rows:
            if row.prompt_logprobs is not None:
                scored = max(0, min(row.count, row.prompt_tokens - row.start - 1))
                result.prompt_logprobs[row.sequence_id] = [
                    _logprobs(reading) for reading in islice(readings, scored)
                ]
            if row.readout is not None:
                drawn = _accepted(row.drafts, list(islice(readings, 1 + len(row.drafts))))
                result.tokens[row.sequence_id] = [reading.token for reading in drawn]
                if row.readout.logprobs is not None or row.readout.labels:
                    result.logprobs[row.sequence_id] = list(map(_logprobs, drawn))
        return result

    def seconds(self) -> dict[str, float]:
        return self._network.seconds()

    def close(self) -> None:
        for holder in ("_network", "_weights_in_use", "pool"):
            vars(self).pop(holder, None)


def _pooled(step: Step, vectors: NDArray[np.float32]) -> StepResult:
    ids = [row.sequence_id for row in step.rows if row.readout is not None]
    return StepResult({id: [] for id in ids}, vectors=dict(zip(ids, vectors, strict=True)))


def _accepted(drafts: Sequence[int], readings: list[_native.Reading]) -> list[_native.Reading]:
    """Those up to the first that a draft did not foretell. The rest followed a wrong token."""
    for index, draft in enumerate(drafts):
        if readings[index].token != draft:
            return readings[: index + 1]
    return readings


def _logprobs(reading: _native.Reading) -> Logprobs:
    return Logprobs(reading.logprob, tuple(reading.top), tuple(reading.labels))
