"""The plain packing, the writing and the fitted packing, one after another."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from operator import call
from typing import TYPE_CHECKING

from paceline.models import Model
from paceline.progress import progress_bar
from paceline.runners.cpu.int4.matrix import Int4Matrix
from paceline.runners.cpu.int4.writing import cache_bytes, write_texts

if TYPE_CHECKING:
    from paceline.runners.cpu.packing import PackedWeights

_SAMPLES_SHARE = 0.12  # of the weights' size is what the samples may take
_MAX_SAMPLES = 384  # the fitted packing's time grows with them
_SAMPLE_BYTES_PER_INPUT = 1.125
_FEEDBACK_BYTES_PER_INPUT = 16  # two floats for each sample, in the two matrices that are under way


def pack_twice(
    weights: "PackedWeights",
    fillers: list[Callable[[], None]],
    model: Model,
    pool: Executor,
    threads: int,
) -> None:
    """`weights` must have their place in memory, and `fillers` pack all of them plainly."""
    matrices = _sampled(weights)
    samples = _sample_count(weights)
    with progress_bar("{title}") as stage:
        show = stage("Packing to int4, only this once: a first rounding (1 of 3)", len(fillers))
        for done, _ in enumerate(pool.map(call, fillers), 1):
            show(done)

        show = stage("Packing to int4: the model writes a sample text (2 of 3)", 100)
        for matrix in matrices:
            matrix.begin_sampling(samples)
        for share in write_texts(weights, model, threads):
            show(round(100 * share))

        show = stage("Packing to int4: a rounding that fits the text (3 of 3)", len(matrices))
        running: Iterator[None] = iter(())
        for done, matrix in enumerate(matrices):
            pieces = list(matrix.fit())  # while the pool finishes the matrix before it
            list(running)
            show(done)
            running = pool.map(call, pieces)
        list(running)


def scratch_bytes(weights: "PackedWeights") -> int:
    """What `pack_twice` takes beside the weights: the samples, and a cache or else the feedback."""
    if not (inputs := [matrix.inputs for matrix in _sampled(weights)]):
        return 0
    samples = _sample_count(weights)
    feedback = _FEEDBACK_BYTES_PER_INPUT * samples * max(inputs)
    kept = int(_SAMPLE_BYTES_PER_INPUT * samples * sum(inputs))
    return kept + max(cache_bytes(weights.description), feedback)


def _sampled(weights: "PackedWeights") -> list[Int4Matrix]:
    return [m for m in weights.matrices if isinstance(m, Int4Matrix) and m.has_own_scales]


def _sample_count(weights: "PackedWeights") -> int:
    sample_bytes = _SAMPLE_BYTES_PER_INPUT * sum(matrix.inputs for matrix in _sampled(weights))
    return min(_MAX_SAMPLES, int(_SAMPLES_SHARE * weights.size / sample_bytes))
