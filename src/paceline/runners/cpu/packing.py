"""Lays a checkpoint's matrices out as the kernels read them. See kernels/formats.h."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline import _native
from paceline._native import GROUP_INPUTS, PANEL_OUTPUTS, Format
from paceline.config import Quantization
from paceline.models import Layer, Model, Tensor
from paceline.runners.cpu.memory import Bytes, reserve
from paceline.runners.cpu.weight_cache import cached

Vector = NDArray[np.float32]

_PIECE_WEIGHTS = 1 << 19  # read at a time, so that loading needs little beyond the packed size
_MOST_THREADS = 8  # each holds a piece, and more would only wait for the disk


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

    def pieces(self) -> Iterator["_Piece"]:
        step = max(1, _PIECE_WEIGHTS // (PANEL_OUTPUTS * self.inputs))
        for index, (part, count) in enumerate(zip(self._parts, self._panel_counts, strict=True)):
            if self._alternate:
                panels = self.panels[index :: len(self._parts)]
            else:
                panels = self.panels[sum(self._panel_counts[:index]) :][:count]
            for first in range(0, count, step):
                rows = slice(first * PANEL_OUTPUTS, (first + step) * PANEL_OUTPUTS)
                yield _Piece(part, rows, self.format, panels[first : first + step])


@dataclass(frozen=True, slots=True)
class _Piece:
    tensor: Tensor
    rows: slice
    format: Format
    panels: Bytes

    def pack(self) -> None:
        packed = np.empty(self.panels.shape, np.uint8)
        if not _native.pack(self.tensor.read(self.rows), self.format, packed):
            raise self.tensor.not_numbers()
        self.panels[:] = packed


class PackedLayer:
    def __init__(self, layer: Layer, quantization: Quantization) -> None:
        self.attention_norm = _vector(layer.attention_norm)
        self.query_key_value = Matrix(quantization, layer.query, layer.key, layer.value)
        biases = layer.query_key_value_bias
        self.query_key_value_bias = biases and np.concatenate([_vector(bias) for bias in biases])
        self.query_norm = layer.query_norm and _vector(layer.query_norm)
        self.key_norm = layer.key_norm and _vector(layer.key_norm)
        self.attention_output = Matrix(quantization, layer.attention_output)
        self.mlp_norm = _vector(layer.mlp_norm)
        self.gate_up = Matrix(quantization, layer.gate, layer.up, alternate=True)
        self.down = Matrix(quantization, layer.down)

    def matrices(self) -> list[Matrix]:
        return [self.query_key_value, self.attention_output, self.gate_up, self.down]


@dataclass(frozen=True, slots=True)
class PackedWeights:
    embedding: Tensor
    layers: list[PackedLayer]
    final_norm: Vector
    output: Matrix


def packed_weights(model: Model, quantization: Quantization, threads: int) -> PackedWeights:
    """The matrices lie one after another, in the order in which a step reads them."""
    checkpoint = model.checkpoint
    layers = [PackedLayer(layer, quantization) for layer in checkpoint.layers]
    output = Matrix(quantization, checkpoint.output)
    matrices = [matrix for layer in layers for matrix in layer.matrices()] + [output]
    size = sum(matrix.size for matrix in matrices)

    def pack() -> Bytes:
        memory = reserve(size, "the weights")
        _place(matrices, memory)
        pieces = [piece for matrix in matrices for piece in matrix.pieces()]
        with ThreadPoolExecutor(min(threads, _MOST_THREADS)) as pool:
            list(pool.map(_Piece.pack, pieces))
        return memory

    _place(matrices, cached(model, quantization, size, pack))
    return PackedWeights(checkpoint.embedding, layers, _vector(checkpoint.final_norm), output)


def _place(matrices: list[Matrix], memory: Bytes) -> None:
    for matrix in matrices:
        matrix.place(memory[: matrix.size])
        memory = memory[matrix.size :]


def _vector(tensor: Tensor) -> Vector:
    values = tensor.read()
    if not np.isfinite(values).all():
        raise tensor.not_numbers()
    return np.pad(values, (0, -len(values) % PANEL_OUTPUTS))


def _count(size: int, unit: int) -> int:
    return -(-size // unit)
