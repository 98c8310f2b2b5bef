"""Packs a whole model into one run of memory, or finds it packed already."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import call
from pathlib import Path

import numpy as np

from paceline._native import PANEL_OUTPUTS
from paceline.config import Quantization
from paceline.models import Checkpoint, Model, ModelDescription, Tensor
from paceline.models.description import Weight, weights_in
from paceline.models.weights.tensors import Floats, Indices, Storage
from paceline.runners.cpu.blocks import (
    PackedLayer,
    PackedNorm,
    PackedPerLayerEmbedding,
    PackedPooling,
)
from paceline.runners.cpu.int4.matrix import Int4Matrix
from paceline.runners.cpu.int4.passes import pack_twice, scratch_bytes
from paceline.runners.cpu.matrices import Matrix
from paceline.runners.cpu.memory import Bytes, reserve
from paceline.runners.cpu.packer import Embedding, Packer
from paceline.runners.cpu.weight_cache import Packed, cached

_MAX_THREADS = 8  # each holds a piece, and more would only wait for the disk
_ALL_ROWS = slice(None)


class PackedWeights:
    """The matrices lie one after another, in the order in which a step reads them."""

    memory: Packed  # once it has been filled or found

    def __init__(
        self, description: ModelDescription, checkpoint: Checkpoint, quantization: Quantization
    ) -> None:
        packer = Packer(description, checkpoint, quantization)
        self.description = description
        self.layers = [PackedLayer(layer, packer) for layer in description.layers]
        self.final_norm = PackedNorm(description.final_norm, packer)
        per_layer = description.per_layer_embedding
        self.per_layer_embedding = per_layer and PackedPerLayerEmbedding(per_layer, packer)
        self.pooling = description.pooling and PackedPooling(description.pooling, packer)
        self.output: Matrix | None = None
        if self.pooling:
            self.embedding = packer.embedding(description.embedding)
        else:
            self.embedding, self.output = packer.embedding_and_output(
                description.embedding, description.output
            )
        if encoder := description.encoder:
            self.positions, self.types = map(packer.embedding, (encoder.positions, encoder.types))
        self.matrices = packer.matrices
        self._parts = [*packer.matrices, *packer.tables]
        self.size = sum(part.size for part in self._parts)

    def divide(self, memory: Bytes) -> Iterator[tuple[Embedding, Bytes]]:
        ends = np.cumsum([part.size for part in self._parts])
        return zip(self._parts, np.split(memory, ends[:-1]), strict=True)

    def place(self, memory: Bytes) -> None:
        for part, place in self.divide(memory):
            part.place(place)


def packed_weights(model: Model, quantization: Quantization, threads: int) -> PackedWeights:
    with model.identity.unchanged():
        weights = PackedWeights(model.description, model.checkpoint, quantization)
    packers = min(threads, _MAX_THREADS)

    def pack() -> Bytes:
        memory = reserve(weights.size, "the weights")
        fillers = [
            filler for part, place in weights.divide(memory) for filler in part.fillers(place)
        ]
        with model.identity.unchanged(), ThreadPoolExecutor(packers) as pool:
            if any(isinstance(matrix, Int4Matrix) for matrix in weights.matrices):
                weights.place(memory)
                pack_twice(weights, fillers, model, pool, threads)
                # They must let go of `memory`, or it would still be there beside the cached file.
                weights.place(reserve(weights.size, "the weights"))
            else:
                list(pool.map(call, fillers))
        return memory

    weights.memory = cached(
        model.identity.cache_folder(), quantization, weights.size, pack, packers
    )
    weights.place(weights.memory.bytes)
    return weights


def packed_bytes(description: ModelDescription, quantization: Quantization) -> int:
    """The memory that the weights will take."""
    return _planned(description, quantization).size


def packing_bytes(description: ModelDescription, quantization: Quantization) -> int:
    """The most memory that packing them takes, the weights included."""
    planned = _planned(description, quantization)
    return planned.size + scratch_bytes(planned)


def bytes_per_weight(description: ModelDescription, quantization: Quantization) -> float:
    """On average, in the matrices that steps multiply by."""
    matrices = _planned(description, quantization).matrices
    weights = sum(matrix.panels * PANEL_OUTPUTS * matrix.inputs for matrix in matrices)
    return sum(matrix.size for matrix in matrices) / weights


def _planned(description: ModelDescription, quantization: Quantization) -> PackedWeights:
    """Needs none of the weights' files. Until their types are known, they count as bfloat16."""
    checkpoint: dict[Weight, Tensor] = {
        weight: _Blank(_NoStorage(description.stored_types.get(weight, "BF16")), weight.shape)
        for weight in weights_in(description)
    }
    if description.tied_output:
        checkpoint[description.output] = checkpoint[description.embedding]
    return PackedWeights(description, checkpoint, quantization)


class _NoStorage(Storage):
    path, row_bytes = Path(), 0

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype

    def fetch(self, rows: Indices) -> Bytes:
        return np.empty((len(rows), 0), np.uint8)


class _Blank(Tensor):
    """It has a type and a shape, and all its values are zero."""

    def read(self, rows: slice = _ALL_ROWS) -> Floats:
        return np.zeros(self.shape, np.float32)[rows]
