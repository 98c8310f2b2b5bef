"""Qwen3: Llama with a norm on each head's query and key."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import HeadNorms, ModelDescription, SelfAttention
from paceline.models.families import llama, qwen2

ARCHITECTURES = ("Qwen3ForCausalLM",)
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def describe(config: Config) -> ModelDescription:
    return llama.decoder(config, attention, llama.mlp, slides=config.flag("use_sliding_window"))


def attention(config: Config, index: int) -> SelfAttention:
    plain, prefix = llama.attention(config, index), f"model.layers.{index}.self_attn"
    query, key = (llama.norm(config, f"{prefix}.{name}_norm", plain.head_dim) for name in "qk")
    return replace(plain, head_norms=HeadNorms(query.weight, key.weight, query.eps))
