"""Lays weights out as the kernels read them. See kernels/formats.h."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from paceline import _native
from paceline._native import GROUP_INPUTS, PANEL_OUTPUTS, Format
from paceline.models import Tensor
from paceline.models.weights.tensors import FLOAT_TYPES
from paceline.runners.cpu.memory import Bytes

PackRows = Callable[[Tensor, slice, Format, Bytes], bool]  # false for weights that are not numbers

_PIECE_WEIGHTS = 1 << 19  # read at a time, so that loading needs little beyond the packed size
_ALIGNMENT_BYTES = 64  # a cache line


class Matrix:
    """Tensors that take the same input, fused so that one product serves them all."""

    stored: Bytes  # once the matrix has its place in memory
    input_scales: NDArray[np.float32] | None = None  # these two are int4's
    samples: _native.InputSamples | None = None

    def __init__(self, parts: list[Tensor], formats: list[Format], alternate: bool = False) -> None:
        """With `alternate`, the parts take turns, panel by panel."""
        self.parts, self._formats = parts, formats
        self.format = formats[0]
        self.inputs = _count(parts[0].shape[1], GROUP_INPUTS) * GROUP_INPUTS
        counts = [_count(part.shape[0], PANEL_OUTPUTS) for part in parts]
        self.panels = sum(counts)
        indices = np.arange(len(parts))
        self._owners = np.tile(indices, counts[0]) if alternate else np.repeat(indices, counts)
        self._panel_bytes = [_native.panel_bytes(format, self.inputs) for format in formats]
        used = sum(count * size for count, size in zip(counts, self._panel_bytes, strict=True))
        self.size = _count(used, _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self.places: NDArray[np.int64] | None = None  # each panel's offset and format, if they vary
        if len(set(formats)) > 1:
            numbers = np.array([format.value for format in formats])
            self.places = np.stack([self._offsets(), numbers[self._owners]], axis=1)

    def place(self, memory: Bytes) -> None:
        self.stored = memory

    def fillers(self, memory: Bytes) -> Iterator[Callable[[], None]]:
        """Calls that each pack a piece of the matrix into `memory`, on any thread."""
        return self.pieces(memory, _pack_rows)

    def pieces(self, memory: Bytes, pack_rows: PackRows) -> Iterator[Callable[[], None]]:
        step, all_offsets = max(1, _PIECE_WEIGHTS // (PANEL_OUTPUTS * self.inputs)), self._offsets()
        for index in range(len(self.parts)):
            offsets = all_offsets[self._owners == index]
            for first in range(0, len(offsets), step):
                rows = slice(first * PANEL_OUTPUTS, (first + step) * PANEL_OUTPUTS)
                yield partial(
                    self._pack, pack_rows, index, rows, offsets[first : first + step], memory
                )

    def _offsets(self) -> NDArray[np.int64]:
        sizes = np.array(self._panel_bytes, np.int64)[self._owners]
        return np.cumsum(sizes) - sizes

    def _pack(
        self,
        pack_rows: PackRows,
        index: int,
        rows: slice,
        offsets: NDArray[np.int64],
        memory: Bytes,
    ) -> None:
        tensor, format = self.parts[index], self._formats[index]
        panels = np.empty((len(offsets), self._panel_bytes[index]), np.uint8)
        if not pack_rows(tensor, rows, format, panels):
            raise tensor.not_numbers()
        for offset, panel in zip(offsets, panels, strict=True):
            memory[offset : offset + panel.size] = panel


class FloatTable:
    """Rows of floats as the checkpoint stores them, or else in float32."""

    stored: Bytes  # once the table has its place in memory

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.dtype = tensor.dtype if tensor.dtype in FLOAT_TYPES else "F32"
        self.size = math.prod(tensor.shape) * FLOAT_TYPES[self.dtype].itemsize

    def place(self, memory: Bytes) -> None:
        self.stored = memory

    def fillers(self, memory: Bytes) -> Iterator[Callable[[], None]]:
        tokens, width = self._tensor.shape
        table, step = memory.reshape(tokens, -1), max(1, _PIECE_WEIGHTS // width)
        for at in range(0, tokens, step):
            yield partial(self._copy, slice(at, at + step), table)

    def _copy(self, rows: slice, table: Bytes) -> None:
        if self._tensor.dtype == self.dtype:
            table[rows] = self._tensor.stored_rows(rows)
        else:
            table[rows] = self._tensor.read(rows).view(np.uint8)


def _pack_rows(tensor: Tensor, rows: slice, format: Format, panels: Bytes) -> bool:
    if tensor.dtype == format.name:
        return _native.pack_ggml(tensor.stored_rows(rows), tensor.shape[1], format, panels)
    values = tensor.read(rows)
    if format == Format.Q8_0:
        values = np.pad(values, ((0, 0), (0, -values.shape[1] % GROUP_INPUTS)))
        return _native.pack_ggml(_as_q8_0(values), values.shape[1], format, panels)
    if format == Format.INT5:
        return _native.pack_rounded(values, format, panels, None, None)
    return _native.pack(values, format, panels)


def _as_q8_0(values: NDArray[np.float32]) -> Bytes:
    """Rows in ggml's blocks: a float16 scale, and then 32 signed bytes."""
    blocks = values.reshape(len(values), -1, 32)
    with np.errstate(all="ignore"):  # what is not a number shows in the scales
        scales = (np.abs(blocks).max(axis=2, keepdims=True) / 127).astype(np.float16)
        codes = np.nan_to_num(blocks / scales).round().clip(-127, 127).astype(np.int8)
    return np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], 2).reshape(len(values), -1)


def _count(size: int, unit: int) -> int:
    return -(-size // unit)
