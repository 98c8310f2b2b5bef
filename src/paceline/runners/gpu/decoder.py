"""The model's layers. Nothing here reads a value back or branches on one, so it can be captured."""

from array import array

import torch
from torch.nn.functional import embedding, linear

from paceline.models import Model
from paceline.records import BLOCK_TOKENS
from paceline.runners.gpu.attention import Attention
from paceline.runners.gpu.device import Device
from paceline.runners.gpu.fused import rms_norm, rope_and_store_kv, silu_and_mul
from paceline.runners.gpu.inputs import Inputs
from paceline.runners.gpu.weights import load_weights


class Decoder:
    def __init__(self, model: Model, device: Device, dtype: torch.dtype) -> None:
        self._model = model.description
        self.attention = Attention(self._model, device)
        self.weights = load_weights(model.checkpoint, device, dtype)
        frequencies = array("f", self._model.rope_frequencies).tobytes()
        self._frequencies = device.upload(frequencies, torch.float32)

    def new_cache(self, blocks: int) -> torch.Tensor:
        """[layer][block][the key heads, then the value heads][position][value]"""
        model = self._model
        return self.weights.output.new_zeros(
            model.layers, blocks, 2 * model.kv_heads, BLOCK_TOKENS, model.head_dim
        )

    def forward(self, inputs: Inputs, cache: torch.Tensor) -> torch.Tensor:
        """Extend the cache, and return for each token what the output layer takes."""
        model, eps = self._model, self._model.norm_eps
        angles = inputs.positions[:, None] * self._frequencies
        cosines, sines = angles.cos(), angles.sin()
        hidden = embedding(inputs.tokens, self.weights.embedding)
        attended = hidden.new_zeros(len(hidden), model.heads * model.head_dim)  # padding stays 0
        for layer, layer_cache in zip(self.weights.layers, cache, strict=True):
            normed = rms_norm(hidden, layer.attention_norm, eps)
            projected = linear(normed, layer.query_key_value, layer.query_key_value_bias)
            queries = rope_and_store_kv(
                model, projected, layer.query_key_norm, cosines, sines, inputs.slots, layer_cache
            )
            self.attention.attend(
                queries, layer_cache, inputs.tables, inputs.tasks, inputs.merges,
                inputs.has_prefill, attended,
            )  # fmt: skip
            hidden.addmm_(attended, layer.attention_output.T)  # the product adds the residual too

            normed = rms_norm(hidden, layer.mlp_norm, eps)
            hidden.addmm_(silu_and_mul(linear(normed, layer.gate_up)), layer.down.T)
        return rms_norm(hidden, self.weights.final_norm, eps)
