"""Mistral: Llama with a sliding window, in some versions."""

from paceline.models.config import Config
from paceline.models.description import ModelDescription
from paceline.models.families import llama

ARCHITECTURES = ("MistralForCausalLM",)
DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


def describe(config: Config) -> ModelDescription:
    return llama.decoder(config, llama.attention, llama.mlp, slides=True)
