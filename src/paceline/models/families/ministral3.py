"""Ministral 3: Llama with YaRN, and queries that grow past the original context."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import ModelDescription, QueryGrowth, SelfAttention
from paceline.models.families import llama
from paceline.models.rope import rope_section, with_rope

ARCHITECTURES = ("Ministral3ForCausalLM",)
DEFAULTS = {
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1_000_000.0,
        "factor": 16.0,
        "original_max_position_embeddings": 16_384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}


def describe(config: Config) -> ModelDescription:
    return llama.decoder(config, attention, llama.mlp)


def attention(config: Config, index: int) -> SelfAttention:
    rope = rope_section(config)
    growth = None
    if rate := rope.positive_or_zero("llama_4_scaling_beta"):
        growth = QueryGrowth(rate, rope.count("original_max_position_embeddings", most=1 << 24))
    plain_rope = rope.replaced(llama_4_scaling_beta=None, max_position_embeddings=None)
    plain = llama.attention(with_rope(config, plain_rope), index)
    return replace(plain, query_growth=growth, window=llama.window(config))
