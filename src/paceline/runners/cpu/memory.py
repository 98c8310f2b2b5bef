"""Large runs of bytes straight from the system, in huge pages where it has them.

A step streams through all the weights, and with small pages it misses the TLB every 4 KiB.
"""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

from paceline.errors import PacelineError

Bytes = NDArray[np.uint8]


def reserve(size: int, purpose: str) -> Bytes:
    """Zeros that take up memory only once they are touched."""
    try:
        return as_array(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    except (OSError, OverflowError):
        raise PacelineError(
            f"the system refused {size / 2**20:,.0f} MiB of memory for {purpose}"
        ) from None


def as_array(memory: mmap.mmap) -> Bytes:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
