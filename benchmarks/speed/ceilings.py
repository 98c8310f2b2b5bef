"""What this machine can do at most: `python -m benchmarks.speed.ceilings`.

Each figure is the best of several tries, since noise can only lower it.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from paceline import _native
from paceline.machine import granted_cpus
from paceline.runners.cpu.memory import reserve

READ_BYTES = 1 << 30  # far more than any cache holds
MULTIPLY_ADDS_PER_THREAD = 1 << 33
TRIES = 7


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    multiply_adds_per_second: float  # int8, in the kernels' own instructions, from registers


def measure(threads: int) -> Ceilings:
    memory = reserve(READ_BYTES, "measuring bandwidth")
    memory[:] = 1  # untouched pages would all be one page of zeros
    shares = np.array_split(memory, threads)
    read_seconds = _best_seconds(threads, lambda thread: _native.only_read(shares[thread]))
    multiply_seconds = _best_seconds(
        threads, lambda _: _native.only_multiply(MULTIPLY_ADDS_PER_THREAD)
    )
    return Ceilings(
        READ_BYTES / read_seconds, threads * MULTIPLY_ADDS_PER_THREAD / multiply_seconds
    )


def _best_seconds(threads: int, work: Callable[[int], object]) -> float:
    tries = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(TRIES):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            tries.append(time.perf_counter() - start)
    return min(tries)


if __name__ == "__main__":
    ceilings = measure(granted_cpus())
    print(f"{granted_cpus()} threads, {_native.instruction_sets()[0]}")
    print(f"memory read    {ceilings.bytes_per_second / 1e9:6.1f} GB/s")
    print(f"int8 products  {ceilings.multiply_adds_per_second / 1e9:6.1f} G multiply-adds/s")
