"""Decides which weights get 4-bit codes. The rest get 5, and the whole stays below Q4_K_M's size.

A fifth bit takes three quarters off a matrix's squared error. For each byte, that was measured to
matter least in the queries and the MLP's gate, and next least in the up matrices of middle layers.
"""

import math
from collections.abc import Iterable, Iterator

from paceline.models.description import (
    Experts,
    FeedForward,
    Mlp,
    MlpAndExperts,
    ModelDescription,
    Weight,
    weights_in,
)

_WIDE_BITS = 5.3125  # a weight, with its share of the scales
# What may be spent. The last two are Q4_K_M's own, and its layers take 4.8 or a little more.
_LAYER_BITS, _OUTPUT_BITS, _EMBEDDING_BITS = 4.75, 6.5625, 4.5


def narrow_weights(model: ModelDescription) -> frozenset[Weight]:
    mlps = [list(_mlps(layer.feed_forward)) for layer in model.layers]
    narrow = {attention.query for attention in model.attentions}
    narrow |= {weight for layer in mlps for mlp in layer for weight in (mlp.gate, mlp.up)}
    spare_bits = _count(narrow) + (_LAYER_BITS - _WIDE_BITS) * _count(weights_in(model.layers))
    spare_bits += (_OUTPUT_BITS - _WIDE_BITS) * _count([model.output])
    if not model.tied_output:
        spare_bits += (_EMBEDDING_BITS - _WIDE_BITS) * _count([model.embedding])
    # From both ends inwards, and twice as fast from the last layer, where it matters more.
    for index in sorted(range(len(mlps)), key=lambda i: min(len(mlps) - 1 - i, 2 * i + 1)):
        ups = {mlp.up for mlp in mlps[index]}
        if (spare_bits := spare_bits - _count(ups)) >= 0:
            narrow -= ups
    return frozenset(narrow)


def _mlps(block: FeedForward) -> Iterator[Mlp]:
    """All but a shared expert, which is small and which every token meets."""
    match block:
        case Mlp():
            yield block
        case Experts():
            yield from block.experts
        case MlpAndExperts():
            yield block.mlp
            yield from block.experts.experts


def _count(weights: Iterable[Weight]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)
