"""What a runner must know about a model: a list of layers, each made of building blocks.

A family makes this from a config alone, so it is known before any weights are downloaded.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from itertools import accumulate
from typing import Literal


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
    """An RMS norm, times `offset` + `weight`. With a bias it is a LayerNorm, as encoders have."""

    weight: Weight
    eps: float
    offset: float = 0.0
    bias: Weight | None = None


@dataclass(frozen=True, slots=True)
class Rope:
    # Radians per position. Of n frequencies, number i turns a head's values i and i + n together.
    frequencies: tuple[float, ...]
    scale: float = 1.0  # of the values that are turned; any after them pass as they are
    # LongRoPE has other frequencies for a context of at most `short_tokens`.
    short_frequencies: tuple[float, ...] = ()
    short_tokens: int = 0


@dataclass(frozen=True, slots=True)
class QueryGrowth:
    """Queries are multiplied by 1 + rate * log(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True, slots=True)
class SelfAttention:
    """Grouped-query attention. It is causal, except in an encoder."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # of a query times a key
    rope: Rope | None
    query: Weight
    key: Weight | None  # None with `kv_layer`
    value: Weight | None  # None with `kv_layer`, or if the key's projection gives the value too
    output: Weight
    biases: tuple[Weight, ...] = ()  # none, or one for each of `projections`
    output_bias: Weight | None = None
    query_norm: Norm | None = None  # of each head, before rope
    key_norm: Norm | None = None
    value_norm_eps: float | None = None  # of a norm with no weights on each head's value
    window: int | None = None  # how many positions a token sees, its own included; None for all
    kv_layer: int | None = None  # the earlier layer whose keys and values this one reads
    gated: bool = False  # whether a gate follows each head's query; its sigmoid scales the result
    sinks: Weight | None = None  # for each head, a score that joins the softmax and has no value
    query_growth: QueryGrowth | None = None

    @property
    def projections(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in (self.query, self.key, self.value) if weight)


@dataclass(frozen=True, slots=True)
class GatedDeltaRule:
    """Linear attention. Each value head keeps a matrix S that maps keys to values.

    Queries, keys and values go through the convolution and SiLU, and the first two are scaled to
    length 1. Then, for each token:

        S *= exp(-exp(log_decay_rates) * softplus(step + step_bias))
        S += sigmoid(beta) * (value - S key) key^T
        result = norm(S query / sqrt(key_dim)) * silu(gate)
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    query_key_value: Weight
    gate: Weight
    beta: Weight
    step: Weight
    convolution: Weight  # [channel][1][tap]
    step_bias: Weight
    log_decay_rates: Weight
    norm: Norm
    output: Weight
    # Whether value heads take the key heads in turn. Otherwise neighbours share one.
    tiled_values: bool = False

    @property
    def taps(self) -> int:
        return self.convolution.shape[-1]


@dataclass(frozen=True, slots=True)
class ShortConvolution:
    """output(output_gate(x) * convolution(input_gate(x) * value(x))), over the last few tokens."""

    input_gate: Weight
    output_gate: Weight
    value: Weight
    convolution: Weight  # [channel][1][tap]
    output: Weight

    @property
    def channels(self) -> int:
        return self.convolution.shape[0]

    @property
    def taps(self) -> int:
        return self.convolution.shape[-1]


Mixer = SelfAttention | GatedDeltaRule | ShortConvolution


@dataclass(frozen=True, slots=True)
class ClampedSwiglu:
    """gate * sigmoid(alpha * gate) * (up + 1), with gate <= limit and |up| <= limit."""

    alpha: float
    limit: float


Activation = (
    Literal["silu", "gelu", "exact_gelu", "relu", "tanh", "sigmoid", "identity"] | ClampedSwiglu
)
"""Plain "gelu" is the tanh form."""


@dataclass(frozen=True, slots=True)
class Mlp:
    """down(activation(gate(x)) * up(x))"""

    gate: Weight
    up: Weight
    down: Weight
    activation: Activation = "silu"
    gate_up_bias: Weight | None = None  # the gate's values and the up's alternate
    down_bias: Weight | None = None

    @property
    def intermediate_size(self) -> int:
        return self.gate.shape[0]


@dataclass(frozen=True, slots=True)
class SharedExpert:
    """An MLP that every token takes, weighted by sigmoid(gate(x))."""

    mlp: Mlp
    gate: Weight


@dataclass(frozen=True, slots=True)
class Experts:
    """A token goes through the MLPs that the router scores highest, weighted by a softmax."""

    router: Weight
    experts: tuple[Mlp, ...]
    experts_per_token: int
    renormalize: bool  # whether the softmax is over the chosen experts alone, or over all
    shared: SharedExpert | None = None
    router_bias: Weight | None = None
    router_norm: Norm | None = None  # that the router reads through, if not that of the experts
    router_scale: float = 1.0  # of its scores
    expert_scales: Weight | None = None  # of each expert's weight, after the softmax


@dataclass(frozen=True, slots=True)
class MlpAndExperts:
    """The sum of the two, each through a norm. The layer's own norm is the MLP's alone."""

    mlp: Mlp
    mlp_output_norm: Norm
    experts_norm: Norm
    experts: Experts
    experts_output_norm: Norm


@dataclass(frozen=True, slots=True)
class PlainMlp:
    """down(activation(up(x))), as encoders have."""

    up: Weight
    up_bias: Weight
    down: Weight
    down_bias: Weight
    activation: Activation

    @property
    def intermediate_size(self) -> int:
        return self.up.shape[0]


FeedForward = Mlp | Experts | MlpAndExperts | PlainMlp


@dataclass(frozen=True, slots=True)
class PerLayerEmbedding:
    """A second embedding, whose rows have a part of `size` values for each layer."""

    size: int
    table: Weight
    norm: Norm
    activation: Activation


@dataclass(frozen=True, slots=True)
class PerLayerInput:
    """A layer's third block. With x the first embedding, and the rest from `PerLayerEmbedding`:

    input = (norm(projection(x) / sqrt(hidden_size)) + part * sqrt(size)) / sqrt(2)
    hidden += output_norm(output(activation(gate(hidden)) * input))
    """

    projection: Weight
    gate: Weight
    output: Weight
    output_norm: Norm


@dataclass(frozen=True, slots=True)
class Layer:
    """The mixer lets a token see those before it, and the feed-forward works on it alone.

    Each reads the hidden state through its norm, and adds to it its result, through its output
    norm if it has one, times `residual_scale`.
    """

    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: FeedForward
    residual_scale: float = 1.0
    mixer_output_norm: Norm | None = None
    feed_forward_output_norm: Norm | None = None
    per_layer_input: PerLayerInput | None = None
    output_scale: Weight | None = None  # one number, which multiplies the hidden state at the end


@dataclass(frozen=True, slots=True)
class Encoder:
    """What sets an encoder apart. Every token sees the whole text, so there is nothing to cache.
    Its norms replace the hidden state, and a block's result is added to that.
    """

    # A row of each is added to a token's embedding.
    positions: Weight
    types: Weight  # the second is for the second text of a pair
    padding_token: int | None  # has the position of its own id, and the others count on from there

    @property
    def position_count(self) -> int:
        return self.positions.shape[0]

    @property
    def type_count(self) -> int:
        return self.types.shape[0]


@dataclass(frozen=True, slots=True)
class Dense:
    weight: Weight
    bias: Weight | None
    activation: Activation

    @property
    def size(self) -> int:
        return self.weight.shape[0]


Task = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True, slots=True)
class Pooling:
    """How a text's final hidden states become one vector. A reranker's has one value: its score."""

    task: Literal["embed", "rerank"]
    mode: Literal["cls", "mean", "max", "lasttoken"]
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    include_prompt: bool = True  # among the tokens that are pooled
    prompts: Mapping[str, str] = field(default_factory=dict, hash=False)  # put before a text
    default_prompt: str = ""
    lower_case: bool = False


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
    logits_cap: float | None = None  # logits become cap * tanh(logits / cap)
    per_layer_embedding: PerLayerEmbedding | None = None
    family: str = field(default="", compare=False)  # the config's `model_type`
    encoder: Encoder | None = None
    pooling: Pooling | None = None  # takes the place of `output`, which is tied and never computed
    unused: frozenset[str] = frozenset()  # tensors that a checkpoint may hold to no effect
    # Each weight's `Tensor.dtype`, on which its size in memory depends. Empty until it is known.
    stored_types: Mapping[Weight, str] = field(default_factory=dict, compare=False, repr=False)

    @property
    def task(self) -> Task:
        return self.pooling.task if self.pooling else "generate"

    @property
    def parameters(self) -> int:
        """How many weights the model has; a tied output layer adds none."""
        return parameters_in(self) - (parameters_in(self.output) if self.tied_output else 0)

    @property
    def active_layer_parameters(self) -> int:
        """How many weights one token meets between the embedding and the output layer."""
        idle = sum(
            parameters_in(block.experts[block.experts_per_token :]) for block in self.expert_blocks
        )
        return parameters_in((self.layers, self.final_norm)) - idle

    @property
    def embeddings(self) -> list[Weight]:
        """The tables in which tokens are looked up."""
        second = self.per_layer_embedding
        return [self.embedding, second.table] if second else [self.embedding]

    @property
    def mixers(self) -> list[Mixer]:
        return [layer.mixer for layer in self.layers]

    @property
    def attentions(self) -> list[SelfAttention]:
        return [mixer for mixer in self.mixers if isinstance(mixer, SelfAttention)]

    @property
    def expert_blocks(self) -> list[Experts]:
        blocks = (layer.feed_forward for layer in self.layers)
        inner = (block.experts if isinstance(block, MlpAndExperts) else block for block in blocks)
        return [block for block in inner if isinstance(block, Experts)]


def weights_in(part: object) -> Iterator[Weight]:
    """Every weight of a model, a block, or a tuple of blocks."""
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from weights_in(item)
    elif is_dataclass(part) and not isinstance(part, Rope):
        for each in fields(part):
            yield from weights_in(getattr(part, each.name))


def parameters_in(part: object) -> int:
    return sum(math.prod(weight.shape) for weight in weights_in(part))
