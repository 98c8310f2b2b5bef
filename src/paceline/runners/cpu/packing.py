"""Packs a whole model into one run of memory, or finds it packed already."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from paceline.config import Quantization
from paceline.models import Model, ModelDescription
from paceline.runners.cpu.blocks import PackedLayer, PackedNorm, PackedPerLayerEmbedding
from paceline.runners.cpu.matrices import Embedding, Matrix, Packer
from paceline.runners.cpu.memory import Bytes, reserve
from paceline.runners.cpu.weight_cache import Packed, cached

_MAX_THREADS = 8  # each holds a piece, and more would only wait for the disk


@dataclass(frozen=True, slots=True)
class PackedWeights:
    description: ModelDescription
    memory: Packed
    embedding: Embedding
    layers: list[PackedLayer]
    final_norm: PackedNorm
    output: Matrix
    per_layer_embedding: PackedPerLayerEmbedding | None


def packed_weights(model: Model, quantization: Quantization, threads: int) -> PackedWeights:
    """The matrices lie one after another, in the order in which a step reads them."""
    description, packer = model.description, Packer(model.checkpoint, quantization)
    with model.identity.unchanged():
        layers = [PackedLayer(layer, packer) for layer in description.layers]
        final_norm = PackedNorm(description.final_norm, packer)
        per_layer = None
        if block := description.per_layer_embedding:
            per_layer = PackedPerLayerEmbedding(block, model.checkpoint, packer)
    output = packer.matrix(description.output)
    embedding = Embedding(model.checkpoint[description.embedding])
    parts: list[Matrix | Embedding] = [*packer.matrices, embedding]
    if per_layer:
        parts.append(per_layer.table)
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
    return PackedWeights(description, packed, embedding, layers, final_norm, output, per_layer)
