"""Copies a checkpoint to the device, a piece at a time, so that the host needs little memory."""

import math
from dataclasses import dataclass

import torch

from paceline.models import Checkpoint, Layer, Tensor
from paceline.runners.gpu.device import Device

_STORED_AS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PIECE_VALUES = 1 << 23


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """Tensors that take the same input are stacked, so that one product serves them all."""

    attention_norm: torch.Tensor
    query_key_value: torch.Tensor
    query_key_value_bias: torch.Tensor | None
    query_key_norm: torch.Tensor | None
    attention_output: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


@dataclass(frozen=True, slots=True)
class Weights:
    embedding: torch.Tensor
    layers: list[LayerWeights]
    final_norm: torch.Tensor
    output: torch.Tensor


def load_weights(checkpoint: Checkpoint, device: Device, dtype: torch.dtype) -> Weights:
    def stacked(*parts: Tensor) -> torch.Tensor:
        heights = [part.shape[0] for part in parts]
        whole = torch.empty(sum(heights), *parts[0].shape[1:], dtype=dtype, device=device.place)
        for part, target in zip(parts, whole.split_with_sizes(heights), strict=True):
            _fill(target, part, device)
        return whole

    def load_layer(layer: Layer) -> LayerWeights:
        biases, query_norm, key_norm = layer.query_key_value_bias, layer.query_norm, layer.key_norm
        return LayerWeights(
            attention_norm=stacked(layer.attention_norm),
            query_key_value=stacked(layer.query, layer.key, layer.value),
            query_key_value_bias=stacked(*biases) if biases else None,
            query_key_norm=stacked(query_norm, key_norm) if query_norm and key_norm else None,
            attention_output=stacked(layer.attention_output),
            mlp_norm=stacked(layer.mlp_norm),
            gate_up=stacked(layer.gate, layer.up),
            down=stacked(layer.down),
        )

    embedding = stacked(checkpoint.embedding)
    return Weights(
        embedding,
        [load_layer(layer) for layer in checkpoint.layers],
        stacked(checkpoint.final_norm),
        embedding if checkpoint.output is checkpoint.embedding else stacked(checkpoint.output),
    )


def _fill(target: torch.Tensor, source: Tensor, device: Device) -> None:
    values = target.view(-1)
    for first in range(0, len(values), _PIECE_VALUES):
        piece = values[first : first + _PIECE_VALUES]
        piece.copy_(device.upload(source.stored(first, len(piece)), _STORED_AS[source.dtype]))
    extremes = device.download(torch.stack(values.aminmax()))  # a NaN anywhere shows in both
    device.wait()
    if not all(map(math.isfinite, extremes.tolist())):
        raise source.not_numbers()
