"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import ModelDescription, SelfAttention
from paceline.models.families import llama

ARCHITECTURES = ("Qwen2ForCausalLM",)
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def describe(config: Config) -> ModelDescription:
    return llama.decoder(config, attention, llama.mlp)


def attention(config: Config, index: int) -> SelfAttention:
    plain = llama.attention(config, index)
    biases = tuple(map(llama.bias_of, plain.projections))
    return replace(plain, biases=biases, window=window(config, index))


def window(config: Config, index: int) -> int | None:
    # Its configs name a window even though it is switched off.
    if not config.flag("use_sliding_window"):
        return None
    by_default = index >= config.count_or_zero("max_window_layers")
    return llama.window(config) if llama.slides(config, index, by_default) else None
