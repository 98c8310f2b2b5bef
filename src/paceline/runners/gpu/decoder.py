"""The model's layers. Nothing here reads a value back or branches on one, so it can be captured."""

from array import array

import torch
from torch.nn.functional import embedding, linear

from paceline.models import Model
from paceline.models.description import Rope
from paceline.records import BLOCK_TOKENS
from paceline.runners.gpu.attention import Attention
from paceline.runners.gpu.device import Device
from paceline.runners.gpu.fused import rms_norm, rope_and_store_kv, silu_and_mul
from paceline.runners.gpu.inputs import Inputs
from paceline.runners.gpu.weights import load_weights


class Decoder:
    def __init__(self, model: Model, device: Device, dtype: torch.dtype) -> None:
        self._model = model.description
        self._shape = self._model.attentions[0]  # every layer's heads have these sizes
        self.attention = Attention(self._shape, device)
        self.weights = load_weights(model, device, dtype)
        ropes = list(dict.fromkeys(mixer.rope for mixer in self._model.attentions))
        self._rope_of_layer = [ropes.index(mixer.rope) for mixer in self._model.attentions]
        still = Rope((0.0,) * (self._shape.head_dim // 2))  # what a layer without rope turns by
        self._ropes = [
            (device.upload(array("f", rope.frequencies).tobytes(), torch.float32), rope.scale)
            for rope in (rope or still for rope in ropes)
        ]

    def new_cache(self, blocks: int) -> torch.Tensor:
        """[layer][block][the key heads, then the value heads][position][value]"""
        layers, shape = len(self._model.layers), self._shape
        return self.weights.output.new_zeros(
            layers, blocks, 2 * shape.kv_heads, BLOCK_TOKENS, shape.head_dim
        )

    def forward(self, inputs: Inputs, cache: torch.Tensor) -> torch.Tensor:
        """Extend the cache, and return for each token what the output layer takes."""
        model, shape = self._model, self._shape
        cos_sin = []
        for frequencies, scale in self._ropes:
            angles = inputs.positions[:, None] * frequencies
            cos_sin.append((_scaled(angles.cos(), scale), _scaled(angles.sin(), scale)))
        hidden = _scaled(embedding(inputs.tokens, self.weights.embedding), model.embedding_scale)
        attended = hidden.new_zeros(len(hidden), shape.heads * shape.head_dim)  # padding stays 0
        layers = zip(
            model.layers,
            model.attentions,
            self.weights.layers,
            self._rope_of_layer,
            cache,
            strict=True,
        )
        for layer, block, weights, rope, layer_cache in layers:
            normed = rms_norm(hidden, weights.mixer_norm, layer.mixer_norm.eps)
            projected = linear(normed, weights.query_key_value, weights.query_key_value_bias)
            queries = rope_and_store_kv(
                block, projected, weights.query_key_norm, *cos_sin[rope], inputs.slots,
                layer_cache,
            )  # fmt: skip
            self.attention.attend(
                queries, block.scale, layer_cache, inputs.tables, inputs.tasks, inputs.merges,
                inputs.has_prefill, attended,
            )  # fmt: skip
            # The product adds the residual too.
            hidden.addmm_(attended, weights.attention_output.T, alpha=layer.residual_scale)

            normed = rms_norm(hidden, weights.feed_forward_norm, layer.feed_forward_norm.eps)
            gated = silu_and_mul(linear(normed, weights.gate_up))
            hidden.addmm_(gated, weights.down.T, alpha=layer.residual_scale)
        normed = rms_norm(hidden, self.weights.final_norm, model.final_norm.eps)
        return _scaled(normed, model.logits_scale)  # the output layer is linear


def _scaled(values: torch.Tensor, scale: float) -> torch.Tensor:
    return values if scale == 1 else values * scale
