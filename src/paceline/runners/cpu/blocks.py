"""One class for each block of models/description.py. kernels/python/records.cpp reads them.

The bias of a matrix NAME is NAME_bias.
"""

import numpy as np

from paceline._native import PANEL_OUTPUTS
from paceline.models.description import (
    Dense,
    Experts,
    FeedForward,
    GatedDeltaRule,
    Layer,
    Mixer,
    Mlp,
    MlpAndExperts,
    Norm,
    PerLayerEmbedding,
    PerLayerInput,
    PlainMlp,
    Pooling,
    SelfAttention,
    ShortConvolution,
    Weight,
)
from paceline.runners.cpu.matrices import Matrix
from paceline.runners.cpu.packer import Packer, Vector


class PackedNorm:
    def __init__(self, norm: Norm, packer: Packer) -> None:
        self.weight, self.eps = packer.vector(norm.weight), norm.eps
        self.weight[: norm.weight.shape[0]] += norm.offset
        self.bias = _vector(norm.bias, packer)


class UnweightedNorm:
    bias = None

    def __init__(self, size: int, eps: float) -> None:
        self.weight, self.eps = _padded(np.ones(size, np.float32)), eps


class PackedAttention:
    def __init__(self, block: SelfAttention, packer: Packer) -> None:
        self.description = block
        self.query_key_value = packer.matrix(*block.projections)
        self.query_key_value_bias = packer.vector(*block.biases) if block.biases else None
        self.query_norm = _norm(block.query_norm, packer)
        self.key_norm = _norm(block.key_norm, packer)
        eps = block.value_norm_eps
        self.value_norm = None if eps is None else UnweightedNorm(block.head_dim, eps)
        self.sinks = _vector(block.sinks, packer)
        self.output = packer.matrix(block.output)
        self.output_bias = _vector(block.output_bias, packer)


class PackedDeltaRule:
    def __init__(self, block: GatedDeltaRule, packer: Packer) -> None:
        self.description = block
        self.input = packer.matrix(block.query_key_value, block.gate, block.beta, block.step)
        self.convolution = packer.vector(block.convolution)
        self.step_bias = packer.vector(block.step_bias)
        self.decay_rates = np.exp(packer.vector(block.log_decay_rates))
        self.norm = PackedNorm(block.norm, packer)
        self.output = packer.matrix(block.output)


class PackedConvolution:
    def __init__(self, block: ShortConvolution, packer: Packer) -> None:
        self.description = block
        self.input = packer.matrix(block.input_gate, block.output_gate, block.value)
        self.convolution = packer.vector(block.convolution)
        self.output = packer.matrix(block.output)


class PackedMlp:
    def __init__(self, block: Mlp, packer: Packer, same_operand_as: Matrix | None = None) -> None:
        self.description = block
        self.gate_up = packer.matrix(
            block.gate, block.up, alternate=True, same_operand_as=same_operand_as
        )
        if block.gate_up_bias:  # from alternating values to alternating panels
            pairs = packer.vector(block.gate_up_bias)[: 2 * block.intermediate_size].reshape(-1, 2)
            panels = [_padded(half).reshape(-1, PANEL_OUTPUTS) for half in pairs.T]
            self.gate_up_bias = np.stack(panels, axis=1).ravel()
        self.down = packer.matrix(block.down)
        self.down_bias = _vector(block.down_bias, packer)


class PackedPlainMlp:
    def __init__(self, block: PlainMlp, packer: Packer) -> None:
        self.description = block
        self.up, self.up_bias = packer.matrix(block.up), packer.vector(block.up_bias)
        self.down, self.down_bias = packer.matrix(block.down), packer.vector(block.down_bias)


class PackedExperts:
    def __init__(self, block: Experts, packer: Packer) -> None:
        self.description, shared = block, block.shared
        self.shared = shared and PackedMlp(shared.mlp, packer)
        # The router is small, and an error in it sends a token to another expert altogether.
        self.router = packer.matrix(block.router, *([shared.gate] if shared else []), exact=True)
        self.router_bias = _vector(block.router_bias, packer)
        self.router_norm = _norm(block.router_norm, packer)
        self.expert_scales = _vector(block.expert_scales, packer)
        first = PackedMlp(block.experts[0], packer)
        self.experts = [first, *(PackedMlp(e, packer, first.gate_up) for e in block.experts[1:])]


class PackedMlpAndExperts:
    def __init__(self, block: MlpAndExperts, packer: Packer) -> None:
        self.description = block
        self.mlp = PackedMlp(block.mlp, packer)
        self.mlp_output_norm = PackedNorm(block.mlp_output_norm, packer)
        self.experts_norm = PackedNorm(block.experts_norm, packer)
        self.experts = PackedExperts(block.experts, packer)
        self.experts_output_norm = PackedNorm(block.experts_output_norm, packer)


class PackedPerLayerEmbedding:
    def __init__(self, block: PerLayerEmbedding, packer: Packer) -> None:
        self.description = block
        self.table = packer.embedding(block.table)
        self.norm = PackedNorm(block.norm, packer)


class PackedPerLayerInput:
    def __init__(self, block: PerLayerInput, packer: Packer) -> None:
        self.projection = packer.matrix(block.projection)
        self.gate = packer.matrix(block.gate)
        self.output = packer.matrix(block.output)
        self.output_norm = PackedNorm(block.output_norm, packer)


class PackedDense:
    def __init__(self, block: Dense, packer: Packer) -> None:
        self.description = block
        # Only one row of each text meets it, so rounding would save no time.
        self.linear = packer.matrix(block.weight, exact=True)
        self.linear_bias = _vector(block.bias, packer)


class PackedPooling:
    def __init__(self, block: Pooling, packer: Packer) -> None:
        self.description = block
        self.dense = [PackedDense(dense, packer) for dense in block.dense]


class PackedLayer:
    def __init__(self, layer: Layer, packer: Packer) -> None:
        self.description = layer
        self.mixer_norm = PackedNorm(layer.mixer_norm, packer)
        self.mixer = _block(layer.mixer, packer)
        self.mixer_output_norm = _norm(layer.mixer_output_norm, packer)
        self.feed_forward_norm = PackedNorm(layer.feed_forward_norm, packer)
        self.feed_forward = _block(layer.feed_forward, packer)
        self.feed_forward_output_norm = _norm(layer.feed_forward_output_norm, packer)
        third = layer.per_layer_input
        self.per_layer_input = third and PackedPerLayerInput(third, packer)
        scale = layer.output_scale
        self.output_scale = float(packer.vector(scale)[0]) if scale else 1.0


def _block(block: Mixer | FeedForward, packer: Packer) -> object:
    match block:
        case SelfAttention():
            return PackedAttention(block, packer)
        case GatedDeltaRule():
            return PackedDeltaRule(block, packer)
        case ShortConvolution():
            return PackedConvolution(block, packer)
        case Mlp():
            return PackedMlp(block, packer)
        case PlainMlp():
            return PackedPlainMlp(block, packer)
        case Experts():
            return PackedExperts(block, packer)
        case MlpAndExperts():
            return PackedMlpAndExperts(block, packer)


def _norm(norm: Norm | None, packer: Packer) -> PackedNorm | None:
    return PackedNorm(norm, packer) if norm else None


def _vector(weight: Weight | None, packer: Packer) -> Vector | None:
    return packer.vector(weight) if weight else None


def _padded(values: Vector) -> Vector:
    return np.pad(values, (0, -len(values) % PANEL_OUTPUTS))
