"""What a runner must know about a model: a list of layers, each made of building blocks.

A family makes this from a config alone, so it is known before any weights are downloaded.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import accumulate


@dataclass(frozen=True, slots=True)
class Weight:
    """A tensor that the checkpoint must hold, or some rows of one."""

    name: str
    stored_shape: tuple[int, ...]
    rows: range | None = None  # counted through every dimension but the last; a vector's values
    transposed: bool = False  # whether the last two dimensions are swapped before rows are taken

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored_shape
        if self.transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        return shape if self.rows is None else (len(self.rows), *shape[1:][-1:])

    def split(self, *heights: int) -> list["Weight"]:
        """The matrices that were stored one after another as this one."""
        ends = accumulate(heights)
        return [
            replace(self, rows=range(end - n, end)) for n, end in zip(heights, ends, strict=True)
        ]


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm."""

    weight: Weight
    eps: float


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """RMS norms of each head's query and key, before rope."""

    query: Weight
    key: Weight
    eps: float


@dataclass(frozen=True, slots=True)
class Rope:
    # Radians per position. Of n frequencies, number i turns a head's values i and i + n together.
    frequencies: tuple[float, ...]
    scale: float = 1.0  # of the values that are turned; any after them pass as they are


@dataclass(frozen=True, slots=True)
class SelfAttention:
    """Causal grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of a query times a key
    rope: Rope | None
    query: Weight
    key: Weight
    value: Weight
    output: Weight
    biases: tuple[Weight, ...] = ()  # none, or those of the query, the key and the value
    head_norms: HeadNorms | None = None


@dataclass(frozen=True, slots=True)
class Mlp:
    """down(silu(gate(x)) * up(x))"""

    gate: Weight
    up: Weight
    down: Weight

    @property
    def intermediate_size(self) -> int:
        return self.gate.shape[0]


@dataclass(frozen=True, slots=True)
class Experts:
    """A token goes through the MLPs that the router scores highest, weighted by a softmax."""

    router: Weight
    experts: tuple[Mlp, ...]
    experts_per_token: int
    renormalize: bool  # whether the softmax is over the chosen experts alone, or over all


@dataclass(frozen=True, slots=True)
class Layer:
    """The mixer lets a token see those before it, and the feed-forward works on it alone.

    Each reads the hidden state through its norm, and adds to it its result times `residual_scale`.
    """

    mixer_norm: Norm
    mixer: SelfAttention
    feed_forward_norm: Norm
    feed_forward: Mlp | Experts
    residual_scale: float = 1.0


@dataclass(frozen=True, slots=True)
class ModelDescription:
    hidden_size: int
    vocab_size: int
    context_tokens: int
    embedding: Weight
    layers: tuple[Layer, ...]
    final_norm: Norm
    output: Weight
    tied_output: bool  # whether the embedding is the output layer too
    embedding_scale: float = 1.0
    logits_scale: float = 1.0

    @property
    def parameters(self) -> int:
        """How many weights the model has; a tied output layer adds none."""
        return _count(self) - (_count(self.output) if self.tied_output else 0)

    @property
    def active_layer_parameters(self) -> int:
        """How many weights one token meets between the embedding and the output layer."""
        idle = sum(_count(block.experts[block.experts_per_token :]) for block in self.expert_blocks)
        return _count((self.layers, self.final_norm)) - idle

    @property
    def mixers(self) -> list[SelfAttention]:
        return [layer.mixer for layer in self.layers]

    @property
    def expert_blocks(self) -> list[Experts]:
        blocks = (layer.feed_forward for layer in self.layers)
        return [block for block in blocks if isinstance(block, Experts)]


def weights_in(part: object) -> Iterator[Weight]:
    """Every weight of a model, a block, or a tuple of blocks."""
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from weights_in(item)
    elif is_dataclass(part) and not isinstance(part, Rope):
        for field in fields(part):
            yield from weights_in(getattr(part, field.name))


def _count(part: object) -> int:
    return sum(math.prod(weight.shape) for weight in weights_in(part))
