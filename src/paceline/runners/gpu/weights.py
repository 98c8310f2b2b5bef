"""Copies a checkpoint to the device, a piece at a time, so that the host needs little memory."""

import math
from dataclasses import dataclass

import torch

from paceline.models import Model, Tensor
from paceline.models.description import Layer, Mlp, SelfAttention, Weight
from paceline.runners.gpu.device import Device

_STORED_AS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_PIECE_VALUES = 1 << 23


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """Tensors that take the same input are stacked, so that one product serves them all."""

    mixer_norm: torch.Tensor
    query_key_value: torch.Tensor
    query_key_value_bias: torch.Tensor | None
    query_key_norm: torch.Tensor | None
    attention_output: torch.Tensor
    feed_forward_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


@dataclass(frozen=True, slots=True)
class Weights:
    embedding: torch.Tensor
    layers: list[LayerWeights]
    final_norm: torch.Tensor
    output: torch.Tensor


def load_weights(model: Model, device: Device, dtype: torch.dtype) -> Weights:
    description, checkpoint = model.description, model.checkpoint

    def stacked(*parts: Weight) -> torch.Tensor:
        heights = [part.shape[0] for part in parts]
        whole = torch.empty(sum(heights), *parts[0].shape[1:], dtype=dtype, device=device.place)
        for part, target in zip(parts, whole.split_with_sizes(heights), strict=True):
            _fill(target, checkpoint[part], device)
        return whole

    def load_layer(layer: Layer) -> LayerWeights:
        attention, mlp = layer.mixer, layer.feed_forward
        assert isinstance(attention, SelfAttention)  # support.py refuses the rest
        assert isinstance(mlp, Mlp)
        norms = [norm.weight for norm in (attention.query_norm, attention.key_norm) if norm]
        return LayerWeights(
            mixer_norm=stacked(layer.mixer_norm.weight),
            query_key_value=stacked(*attention.projections),
            query_key_value_bias=stacked(*attention.biases) if attention.biases else None,
            query_key_norm=stacked(*norms) if norms else None,
            attention_output=stacked(attention.output),
            feed_forward_norm=stacked(layer.feed_forward_norm.weight),
            gate_up=stacked(mlp.gate, mlp.up),
            down=stacked(mlp.down),
        )

    embedding = stacked(description.embedding)
    stored_once = checkpoint[description.output] is checkpoint[description.embedding]
    return Weights(
        embedding,
        [load_layer(layer) for layer in description.layers],
        stacked(description.final_norm.weight),
        embedding if stored_once else stacked(description.output),
    )


def _fill(target: torch.Tensor, source: Tensor, device: Device) -> None:
    step = max(1, _PIECE_VALUES // math.prod(source.shape[1:]))
    for first in range(0, len(target), step):
        rows = slice(first, first + step)
        if source.dtype in _STORED_AS:
            piece = device.upload(source.stored_rows(rows).tobytes(), _STORED_AS[source.dtype])
        else:  # the GPU's kernels take no quantized weights
            piece = device.upload(source.read(rows).tobytes(), torch.float32)
        target[rows].view(-1).copy_(piece)
    extremes = device.download(torch.stack(target.aminmax()))  # a NaN anywhere shows in both
    device.wait()
    if not all(map(math.isfinite, extremes.tolist())):
        raise source.not_numbers()
