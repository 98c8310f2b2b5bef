"""Qwen3: Llama with a norm on each head's query and key."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import ModelDescription, SelfAttention
from paceline.models.families import llama, qwen2

ARCHITECTURES = ("Qwen3ForCausalLM",)
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def describe(config: Config) -> ModelDescription:
    return llama.decoder(config, attention, llama.mlp)


def attention(config: Config, index: int) -> SelfAttention:
    normed = with_head_norms(config, index, llama.attention(config, index))
    return replace(normed, window=qwen2.window(config, index))


def with_head_norms(
    config: Config, index: int, plain: SelfAttention, offset: float = 0.0, name: str = "norm"
) -> SelfAttention:
    prefix = f"model.layers.{index}.self_attn"
    query, key = (llama.norm(config, f"{prefix}.{x}_{name}", plain.head_dim, offset) for x in "qk")
    return replace(plain, query_norm=query, key_norm=key)
