"""A step on the GPU: one copy there, one graph, the sampling, and one wait for what comes back."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from textwrap import shorten

import torch

from paceline.config import SchedulerConfig
from paceline.errors import PacelineError
from paceline.models import Model, ModelDescription
from paceline.records import BLOCK_TOKENS, FULL_ATTENTION, Draw, Row, Step, StepResult
from paceline.runners.gpu.decoder import Decoder
from paceline.runners.gpu.device import Device
from paceline.runners.gpu.graphs import Graphs
from paceline.runners.gpu.inputs import InputBuilder, are_below, require
from paceline.runners.gpu.readouts import Readouts
from paceline.runners.gpu.selfcheck import check_kernels
from paceline.runners.gpu.support import gpu_context_tokens, missing_block


def check_weights_fit(
    model: ModelDescription, gpu: Device | None = None, dtype: torch.dtype = torch.bfloat16
) -> None:
    gpu, needed_bytes = gpu or Device(), model.parameters * dtype.itemsize
    if needed_bytes > (free_bytes := gpu.free_bytes()):
        raise PacelineError(
            f"this model's weights take {needed_bytes / 2**30:.1f} GiB, and the {gpu.name} "
            f"has {free_bytes / 2**30:.1f} GiB free; use a smaller model, or --device cpu"
        )


class GpuRunner:
    """Loads the weights. Then `free_bytes` tells what cache fits, and `allocate` makes it."""

    device = "cuda"
    layout = FULL_ATTENTION

    def __init__(
        self,
        model: Model,
        config: SchedulerConfig,
        gpu: Device | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        """The config's seats, step budget and context say which steps to be ready for."""
        if missing := missing_block(model.description):
            raise PacelineError(f"{missing}; give --device cpu")
        self._model, self._dtype = model.description, dtype
        self._seats = config.max_num_seqs
        self._context = config.max_model_len or gpu_context_tokens(self._model)
        self._step_tokens = min(config.max_num_batched_tokens, self._seats * self._context)
        self._gpu = gpu = gpu or Device()
        self.instruction_set = gpu.name
        self._seconds = {"launching": 0.0, "waiting": 0.0}
        with self._taking_memory("this model's weights", "use a smaller model"):
            check_weights_fit(self._model, gpu, dtype)
            self._decoder = Decoder(model, gpu, dtype)
        self._input_builder = InputBuilder(
            self._decoder.attention, self._model.vocab_size, self._seats
        )
        self._readouts = Readouts(self._decoder.weights.output, gpu, self._seats)

    def check_kernels(self) -> None:
        """Raise unless the kernels run on this GPU, and agree with plain PyTorch."""
        try:
            with self._taking_memory("a check of its kernels", "use a smaller model"):
                check_kernels(self._model, self._gpu, self._dtype)
        except Exception as error:  # Triton, its C compiler and the driver each have their own
            self.close()
            if isinstance(error, PacelineError):
                raise
            reason = shorten(f"{type(error).__name__}: {error}", 300)
            raise PacelineError(
                f"the kernels do not run on the {self._gpu.name} ({reason}); give --device cpu"
            ) from error

    def free_bytes(self) -> int:
        """The memory that stays free through the largest step, found by running one."""
        advice = "lower --max-num-batched-tokens or --max-num-seqs"
        with self._taking_memory(f"a step of {self._step_tokens} tokens", advice):
            self._allocate(blocks=1)
            self.run(self._largest_step())
            return self._gpu.free_bytes()  # PyTorch still holds all that the step took

    def allocate(self, cache_tokens: int) -> None:
        with self._taking_memory(f"a cache of {cache_tokens} tokens", "lower --kv-cache-tokens"):
            self._allocate(blocks=-(-cache_tokens // BLOCK_TOKENS))

    def run(self, step: Step) -> StepResult:
        began = time.perf_counter()
        with self._gpu.selected():
            blocks = self._cache.shape[1]
            copied = [block for copy in step.copies for block in copy]
            require(are_below(blocks, copied), "a copy names a block outside the cache")
            for source, target in step.copies:
                self._cache[:, target].copy_(self._cache[:, source])
            finishes = []
            if step.rows:
                hidden = self._graphs.run(self._input_builder.build(step.rows, blocks))
                finishes = self._readouts.queue(hidden, step.rows)  # while the GPU runs the layers
            queued = time.perf_counter()
            self._gpu.wait()
        self._seconds["launching"] += queued - began
        self._seconds["waiting"] += time.perf_counter() - queued
        scored = (row.sequence_id for row in step.rows if row.prompt_logprobs is not None)
        result = StepResult({}, prompt_logprobs={sequence_id: [] for sequence_id in scored})
        for finish in finishes:
            finish(result)
        return result

    def seconds(self) -> dict[str, float]:
        return dict(self._seconds)

    def close(self) -> None:
        self._drop("_graphs", "_cache", "_readouts", "_input_builder", "_decoder")

    def _allocate(self, blocks: int) -> None:
        """The graphs hold the cache's address, so they are made anew with it."""
        self._drop("_graphs", "_cache")
        self._cache = self._decoder.new_cache(blocks)
        self._graphs = Graphs(
            partial(self._decoder.forward, cache=self._cache),
            self._gpu,
            seats=self._seats,
            step_tokens=self._step_tokens,
            table_entries=min(self._seats, self._step_tokens) * -(-self._context // BLOCK_TOKENS),
            extra_tasks=self._decoder.attention.tasks_to_fill,
        )

    def _largest_step(self) -> Step:
        """The whole budget over all the seats, with every readout, and all of it in block 0."""
        seats = min(self._seats, self._step_tokens)
        draw, rows = Draw(temperature=1.0, logprobs=20), []
        for seat in range(seats):
            count = len(range(seat, self._step_tokens, seats))
            blocks = [0] * -(-count // BLOCK_TOKENS)
            rows.append(Row(seat, [0] * count, count, 0, count, blocks, draw, prompt_logprobs=1))
        return Step(rows)

    def _drop(self, *attributes: str) -> None:
        for name in attributes:
            vars(self).pop(name, None)
        self._gpu.release()

    @contextmanager
    def _taking_memory(self, purpose: str, advice: str) -> Iterator[None]:
        try:
            # A tensor made in the caller's inference mode could not be written by another thread.
            with self._gpu.selected(), torch.inference_mode(False):
                yield
                self._gpu.wait()  # steps may come from another thread, and so on another stream
        except RuntimeError as error:  # from PyTorch's allocator, the driver or cuBLAS
            if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
                raise
            self.close()
            raise PacelineError(
                f"the {self._gpu.name} has too little free memory for {purpose}; {advice}, "
                "or stop other programs that use it"
            ) from None
