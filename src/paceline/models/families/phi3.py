"""Phi-3 and Phi-4: Llama with fused projections, and in some versions rope on part of a head."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import Mlp, ModelDescription, Rope, SelfAttention, Weight
from paceline.models.families import llama
from paceline.models.rope import rope_of_type, rope_section, rope_type

ARCHITECTURES = ("Phi3ForCausalLM",)
DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def describe(config: Config) -> ModelDescription:
    return llama.decoder(config, attention, mlp, slides=True)


def attention(config: Config, index: int) -> SelfAttention:
    plain = llama.attention(config, index, rope)
    name = f"model.layers.{index}.self_attn.qkv_proj.weight"
    query, key, value = _fused(name, plain.query, plain.key, plain.value)
    return replace(plain, query=query, key=key, value=value)


def mlp(config: Config, index: int) -> Mlp:
    plain = llama.mlp(config, index)
    gate, up = _fused(f"model.layers.{index}.mlp.gate_up_proj.weight", plain.gate, plain.up)
    return replace(plain, gate=gate, up=up)


def rope(config: Config, head_dim: int) -> Rope:
    key = "partial_rotary_factor"
    turned = int(head_dim * rope_section(config).positive(key, config.positive(key, default=1)))
    if turned % 2 or not 0 < turned <= head_dim:
        raise config.error(
            key, f"must give an even part of a head's {head_dim} values, not {turned}"
        )
    # Its first versions called LongRoPE "su" and "yarn".
    kind = rope_type(config, ("default", "longrope", "su", "yarn"))
    return rope_of_type("default" if kind == "default" else "longrope", config, turned)


def _fused(name: str, *parts: Weight) -> list[Weight]:
    heights = [part.shape[0] for part in parts]
    return Weight(name, (sum(heights), parts[0].shape[1])).split(*heights)
