"""Phi-3 and Phi-4: Llama with fused projections, and in some versions rope on part of a head."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import Mlp, ModelDescription, Rope, SelfAttention, Weight
from paceline.models.families import llama
from paceline.models.rope import read_partial_rope, rope_type

ARCHITECTURES = ("Phi3ForCausalLM",)
DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def describe(config: Config) -> ModelDescription:
    return llama.decoder(config, attention, mlp)


def attention(config: Config, index: int) -> SelfAttention:
    plain = llama.attention(config, index, rope)
    name = f"model.layers.{index}.self_attn.qkv_proj.weight"
    query, key, value = _fused(name, *plain.projections)
    return replace(plain, query=query, key=key, value=value, window=llama.window(config))


def mlp(config: Config, index: int) -> Mlp:
    plain = llama.mlp(config, index)
    gate, up = _fused(f"model.layers.{index}.mlp.gate_up_proj.weight", plain.gate, plain.up)
    return replace(plain, gate=gate, up=up)


def rope(config: Config, head_dim: int) -> Rope:
    # Its first versions called LongRoPE "su" and "yarn".
    kind = rope_type(config, ("default", "longrope", "su", "yarn"))
    return read_partial_rope(config, head_dim, "default" if kind == "default" else "longrope")


def _fused(name: str, *parts: Weight) -> list[Weight]:
    heights = [part.shape[0] for part in parts]
    return Weight(name, (sum(heights), parts[0].shape[1])).split(*heights)
