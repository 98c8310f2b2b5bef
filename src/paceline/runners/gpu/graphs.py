"""Replays small steps from CUDA graphs.

A step is ten launches a layer, and Python takes longer to make them than a GPU takes to run a small
step. A graph makes them all in one call, but with the addresses and sizes of its capture. So a step
is padded to the next captured shape, and copied into the one buffer that all graphs read.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from paceline.runners.gpu.device import Device
from paceline.runners.gpu.inputs import Inputs, Layout, Shape

_MAX_GRAPH_TOKENS = 512  # a larger step keeps the GPU busy while Python launches it


class Graphs:
    def __init__(
        self,
        forward: Callable[[Inputs], torch.Tensor],
        device: Device,
        *,
        seats: int,
        step_tokens: int,
        table_entries: int,
        extra_tasks: int,
    ) -> None:
        """Capturing runs `forward` on zeros, so the cache must not yet hold anything of value."""
        self._forward, self._device = forward, device
        max_tokens = {
            False: min(seats, step_tokens),
            True: min(max(seats, _MAX_GRAPH_TOKENS), step_tokens),
        }
        self._shapes = {
            has_prefill: [Shape(size, size + extra_tasks, has_prefill) for size in _sizes(tokens)]
            for has_prefill, tokens in max_tokens.items()
        }
        shapes = sorted([*self._shapes[False], *self._shapes[True]], reverse=True)
        size = shapes[0].size(table_entries)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device.place)
        works = [partial(forward, shape.inputs(self._buffer)) for shape in shapes]
        self._graphs = dict(zip(shapes, device.capture(works), strict=True))

    def run(self, layout: Layout) -> torch.Tensor:
        """Queue the step, from a graph if one fits. The result lasts until the next call."""
        shapes = self._shapes[layout.shape.has_prefill]
        index = bisect_left(shapes, layout.shape)
        if index == len(shapes) or shapes[index].size(len(layout.tables)) > len(self._buffer):
            packed = self._device.upload(layout.packed(layout.shape))
            return self._forward(layout.shape.inputs(packed))
        staged = self._device.stage(layout.packed(shapes[index]))
        self._buffer[: len(staged)].copy_(staged, non_blocking=True)
        replay, result = self._graphs[shapes[index]]
        replay()
        return result


def _sizes(max_tokens: int) -> list[int]:
    """Small sizes double, since such a step only waits for the weights and its padding is free."""
    sizes = [1, 2, 4, 8, 16, *range(32, 256, 32), *range(256, max_tokens, 64)]
    return [*(size for size in sizes if size < max_tokens), max_tokens]
