"""Qwen3.5: the gated delta rule in three layers of four, and gated attention in the fourth.

Its norms multiply by 1 + their weights, all but the one inside the delta rule.
"""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import (
    GatedDeltaRule,
    Mixer,
    ModelDescription,
    Rope,
    SelfAttention,
    Weight,
)
from paceline.models.families import llama, qwen3
from paceline.models.rope import read_partial_rope, rope_section, with_rope

ARCHITECTURES = ("Qwen3_5ForCausalLM",)
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def describe(config: Config) -> ModelDescription:
    return llama.decoder(config, mixer, llama.mlp, norm_offset=1)


def mixer(config: Config, index: int) -> Mixer:
    config.refuse_other_than({"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")})
    if "layer_types" in config:
        kind = config.for_layer("layer_types", index, ("full_attention", "linear_attention"))
        full = kind == "full_attention"
    else:
        full = (index + 1) % config.count("full_attention_interval") == 0
    return attention(config, index) if full else delta_rule(config, index)


def attention(config: Config, index: int) -> SelfAttention:
    plain = qwen3.with_head_norms(config, index, llama.attention(config, index, rope), offset=1)
    queries, hidden = plain.query.shape
    return replace(plain, query=Weight(plain.query.name, (2 * queries, hidden)), gated=True)


def rope(config: Config, head_dim: int) -> Rope:
    # These share the frequencies out among an image's axes. Text has one position on all of them.
    section = rope_section(config).replaced(mrope_section=None, mrope_interleaved=None)
    return read_partial_rope(with_rope(config, section), head_dim)


def delta_rule(config: Config, index: int) -> GatedDeltaRule:
    key_heads, value_heads, key_dim, value_dim = (
        config.count(f"linear_{size}", most=4096)
        for size in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    )
    if value_heads % key_heads:
        raise config.error(
            "linear_num_key_heads",
            f"({key_heads}) must divide linear_num_value_heads ({value_heads})",
        )
    hidden, prefix = config.count("hidden_size"), f"model.layers.{index}.linear_attn"
    values = value_heads * value_dim
    channels = 2 * key_heads * key_dim + values
    return GatedDeltaRule(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        query_key_value=Weight(f"{prefix}.in_proj_qkv.weight", (channels, hidden)),
        gate=Weight(f"{prefix}.in_proj_z.weight", (values, hidden)),
        beta=Weight(f"{prefix}.in_proj_b.weight", (value_heads, hidden)),
        step=Weight(f"{prefix}.in_proj_a.weight", (value_heads, hidden)),
        convolution=llama.convolution(
            config, f"{prefix}.conv1d", channels, "linear_conv_kernel_dim"
        ),
        step_bias=Weight(f"{prefix}.dt_bias", (value_heads,)),
        log_decay_rates=Weight(f"{prefix}.A_log", (value_heads,)),
        norm=llama.norm(config, f"{prefix}.norm", value_dim),
        output=Weight(f"{prefix}.out_proj.weight", (hidden, values)),
        tiled_values=config.flag("linear_value_heads_tiled"),  # as GGUF files have them
    )
