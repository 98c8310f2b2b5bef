"""Granite: Llama with multipliers on embeddings, attention and residuals, and divided logits."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import ModelDescription, SelfAttention
from paceline.models.families import llama

ARCHITECTURES = ("GraniteForCausalLM",)
DEFAULTS = llama.DEFAULTS | {
    "embedding_multiplier": 1,
    "attention_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}


def describe(config: Config) -> ModelDescription:
    return scaled(config, llama.decoder(config, attention, llama.mlp))


def attention(config: Config, index: int) -> SelfAttention:
    return replace(llama.attention(config, index), scale=config.positive("attention_multiplier"))


def scaled(config: Config, model: ModelDescription) -> ModelDescription:
    residual_scale = config.positive("residual_multiplier")
    return replace(
        model,
        embedding_scale=config.positive("embedding_multiplier"),
        layers=tuple(replace(layer, residual_scale=residual_scale) for layer in model.layers),
        logits_scale=1 / config.positive("logits_scaling"),
    )
