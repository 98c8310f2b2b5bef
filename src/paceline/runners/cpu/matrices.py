"""Lays weights out as the kernels read them. See kernels/formats.h."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from paceline import _native
from paceline._native import GROUP_INPUTS, PANEL_OUTPUTS, Format
from paceline.config import Quantization
from paceline.models import Checkpoint, Tensor
from paceline.models.description import Weight
from paceline.runners.cpu.memory import Bytes

Vector = NDArray[np.float32]

_PIECE_WEIGHTS = 1 << 19  # read at a time, so that loading needs little beyond the packed size


class Matrix:
    """Tensors that take the same input, fused so that one product serves them all."""

    panels: Bytes  # [panel][byte], once the matrix has its place in memory

    def __init__(self, quantization: Quantization, *parts: Tensor, alternate: bool = False) -> None:
        self._parts = parts
        self._alternate = alternate  # whether the parts take turns, panel by panel
        if quantization == "int8":
            self.format = Format.INT8
        elif all(part.dtype == "BF16" for part in parts):
            self.format = Format.BFLOAT16
        else:
            self.format = Format.FLOAT32
        self.inputs = _count(parts[0].shape[1], GROUP_INPUTS) * GROUP_INPUTS
        self._panel_bytes = _native.panel_bytes(self.format, self.inputs)
        self._panel_counts = [_count(part.shape[0], PANEL_OUTPUTS) for part in parts]
        self.size = sum(self._panel_counts) * self._panel_bytes

    def place(self, memory: Bytes) -> None:
        self.panels = memory.reshape(-1, self._panel_bytes)

    def fillers(self, memory: Bytes) -> Iterator[Callable[[], None]]:
        """Calls that each pack a piece of the matrix into `memory`, on any thread."""
        whole = memory.reshape(-1, self._panel_bytes)
        step = max(1, _PIECE_WEIGHTS // (PANEL_OUTPUTS * self.inputs))
        for index, (part, count) in enumerate(zip(self._parts, self._panel_counts, strict=True)):
            if self._alternate:
                panels = whole[index :: len(self._parts)]
            else:
                panels = whole[sum(self._panel_counts[:index]) :][:count]
            for first in range(0, count, step):
                rows = slice(first * PANEL_OUTPUTS, (first + step) * PANEL_OUTPUTS)
                yield partial(self._pack, part, rows, panels[first : first + step])

    def _pack(self, tensor: Tensor, rows: slice, panels: Bytes) -> None:
        packed = np.empty(panels.shape, np.uint8)
        if not _native.pack(tensor.read(rows), self.format, packed):
            raise tensor.not_numbers()
        panels[:] = packed


class Embedding:
    """The table as the checkpoint stores it, so that a token's vector is exact."""

    stored: Bytes  # once the table has its place in memory

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.dtype = tensor.dtype
        self.size = tensor.size_bytes

    def place(self, memory: Bytes) -> None:
        self.stored = memory

    def fillers(self, memory: Bytes) -> Iterator[Callable[[], None]]:
        tokens, width = self._tensor.shape
        table, step = memory.reshape(tokens, -1), max(1, _PIECE_WEIGHTS // width)
        for at in range(0, tokens, step):
            yield partial(self._copy, slice(at, at + step), table)

    def _copy(self, rows: slice, table: Bytes) -> None:
        table[rows] = self._tensor.stored_rows(rows)


class Packer:
    """Makes the matrices and vectors of blocks, and lists the matrices as they are made."""

    def __init__(self, checkpoint: Checkpoint, quantization: Quantization) -> None:
        self._checkpoint, self._quantization = checkpoint, quantization
        self.matrices: list[Matrix] = []

    def matrix(self, *parts: Weight, alternate: bool = False, exact: bool = False) -> Matrix:
        tensors = (self._checkpoint[part] for part in parts)
        quantization = "none" if exact else self._quantization
        self.matrices.append(Matrix(quantization, *tensors, alternate=alternate))
        return self.matrices[-1]

    def vector(self, *parts: Weight) -> Vector:
        return np.concatenate([_vector(self._checkpoint[part]) for part in parts])


def _vector(tensor: Tensor) -> Vector:
    values = tensor.read().T.ravel()  # a convolution's weights become [tap][channel]
    if not np.isfinite(values).all():
        raise tensor.not_numbers()
    return np.pad(values, (0, -len(values) % PANEL_OUTPUTS))


def _count(size: int, unit: int) -> int:
    return -(-size // unit)
