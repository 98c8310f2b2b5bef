"""Tells a difference between two runs from noise, by the method of batch means.

Neighbouring requests share steps and queues, so they are not independent samples. Each run is cut
into blocks of consecutive requests, a figure is worked out in each, and a t-test compares the
blocks. Runs of the same requests are compared block by block, which cancels the noise that the
traffic itself brings.
"""

import math
from collections.abc import Sequence
from statistics import fmean, variance

BLOCKS = 8
FEWEST_REQUESTS = 2 * BLOCKS

# Student's t at 99%, for BLOCKS - 1 degrees of freedom. A comparison has a dozen figures, and
# blocks are not quite independent, so 95% would raise a false alarm in many of them.
_T = 3.499
_FLOOR = 0.01  # of the mean, so that a block's figure of zero has a logarithm


def steady_direction(
    first: Sequence[float], other: Sequence[float], paired: bool, by_ratio: bool
) -> int:
    """1 if `other`'s blocks are higher than chance explains, -1 if lower, and else 0.

    Times vary in proportion to their size, so they are compared `by_ratio`.
    """
    if by_ratio and (floor := _FLOOR * fmean([*first, *other])):
        first, other = ([math.log(value + floor) for value in it] for it in (first, other))
    if paired:
        spread = variance([b - a for a, b in zip(first, other, strict=True)])
    else:
        spread = variance(first) + variance(other)
    difference = fmean(other) - fmean(first)
    if abs(difference) <= _T * math.sqrt(spread / BLOCKS):
        return 0
    return 1 if difference > 0 else -1
