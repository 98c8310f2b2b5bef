"""Mistral: Llama with a sliding window, in some versions."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import ModelDescription, SelfAttention
from paceline.models.families import llama

ARCHITECTURES = ("MistralForCausalLM",)
DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


def describe(config: Config) -> ModelDescription:
    # With `layer_types`, transformers loads another class, in which only some layers slide.
    return llama.decoder(config, attention, llama.mlp)


def attention(config: Config, index: int) -> SelfAttention:
    window = llama.window(config) if llama.slides(config, index, default=True) else None
    return replace(llama.attention(config, index), window=window)
