"""Lays a checkpoint's weights out as the kernels read them. See kernels/formats.h."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from paceline import _native
from paceline._native import GROUP_INPUTS, PANEL_OUTPUTS, Format
from paceline.config import Quantization
from paceline.models import Layer, Model, Tensor
from paceline.runners.cpu.memory import Bytes, reserve
from paceline.runners.cpu.weight_cache import Packed, cached

Vector = NDArray[np.float32]

_PIECE_WEIGHTS = 1 << 19  # read at a time, so that loading needs little beyond the packed size
_MAX_THREADS = 8  # each holds a piece, and more would only wait for the disk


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
        for at in range(0, self.size, _PIECE_WEIGHTS):
            yield partial(self._copy, at, memory[at : at + _PIECE_WEIGHTS])

    def _copy(self, at: int, piece: Bytes) -> None:
        piece.data[:] = self._tensor.file.read(self._tensor.offset + at, piece.size)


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
    memory: Packed
    embedding: Embedding
    layers: list[PackedLayer]
    final_norm: Vector
    output: Matrix


def packed_weights(model: Model, quantization: Quantization, threads: int) -> PackedWeights:
    """The matrices lie one after another, in the order in which a step reads them."""
    checkpoint = model.checkpoint
    with model.identity.unchanged():
        layers = [PackedLayer(layer, quantization) for layer in checkpoint.layers]
        final_norm = _vector(checkpoint.final_norm)
    output, embedding = Matrix(quantization, checkpoint.output), Embedding(checkpoint.embedding)
    matrices = [matrix for layer in layers for matrix in layer.matrices()]
    parts: list[Matrix | Embedding] = [*matrices, output, embedding]
    ends = np.cumsum([part.size for part in parts]).tolist()
    threads = min(threads, _MAX_THREADS)

    def divide(memory: Bytes) -> Iterator[tuple[Matrix | Embedding, Bytes]]:
        return zip(parts, np.split(memory, ends[:-1]), strict=True)

    def pack() -> Bytes:
        memory = reserve(ends[-1], "the weights")
        fillers = [filler for part, place in divide(memory) for filler in part.fillers(place)]
        with model.identity.unchanged(), ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda fill: fill(), fillers))
        return memory

    packed = cached(model.identity.cache_folder(), quantization, ends[-1], pack, threads)
    for part, place in divide(packed.bytes):
        part.place(place)
    return PackedWeights(packed, embedding, layers, final_norm, output)


def _vector(tensor: Tensor) -> Vector:
    values = tensor.read()
    if not np.isfinite(values).all():
        raise tensor.not_numbers()
    return np.pad(values, (0, -len(values) % PANEL_OUTPUTS))


def _count(size: int, unit: int) -> int:
    return -(-size // unit)
