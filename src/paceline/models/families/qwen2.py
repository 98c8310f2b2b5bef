"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import ModelDescription, SelfAttention, Weight
from paceline.models.families import llama

ARCHITECTURES = ("Qwen2ForCausalLM",)
DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}


def describe(config: Config) -> ModelDescription:
    # Its configs name a window even though it is switched off.
    return llama.decoder(config, attention, llama.mlp, slides=config.flag("use_sliding_window"))


def attention(config: Config, index: int) -> SelfAttention:
    plain = llama.attention(config, index)
    biases = tuple(
        Weight(matrix.name.removesuffix("weight") + "bias", matrix.shape[:1])
        for matrix in (plain.query, plain.key, plain.value)
    )
    return replace(plain, biases=biases)
