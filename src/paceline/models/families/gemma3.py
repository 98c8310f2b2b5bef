"""Gemma 3: five sliding layers to one full, each kind with its own rope; GELU; four norms to a
layer, which multiply by 1 + their weights."""

import math
from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import Layer, Mlp, ModelDescription, Norm, SelfAttention
from paceline.models.families import llama, qwen3
from paceline.models.rope import with_rope

ARCHITECTURES = ("Gemma3ForCausalLM",)
DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1_000_000.0,
    "rope_local_base_freq": 10_000.0,
    "hidden_act": None,  # which transformers ignores in favour of `hidden_activation`
}


def describe(config: Config) -> ModelDescription:
    config.refuse_other_than({"use_bidirectional_attention": (False,)})
    return as_gemma(config, llama.decoder(config, attention, mlp, norm_offset=1))


def as_gemma(config: Config, model: ModelDescription) -> ModelDescription:
    """What Gemma 3 and 4 both change in the frame around their blocks."""
    config.refuse_other_than(
        {"hidden_activation": ("gelu_pytorch_tanh",), "attn_logit_softcapping": (None,)}
    )

    def with_four_norms(index: int, layer: Layer) -> Layer:
        def norm(name: str) -> Norm:
            name = f"model.layers.{index}.{name}_layernorm"
            return llama.norm(config, name, model.hidden_size, layer.mixer_norm.offset)

        return replace(
            layer,
            mixer_output_norm=norm("post_attention"),
            feed_forward_norm=norm("pre_feedforward"),
            feed_forward_output_norm=norm("post_feedforward"),
        )

    return replace(
        model,
        embedding_scale=math.sqrt(model.hidden_size),
        layers=tuple(with_four_norms(index, layer) for index, layer in enumerate(model.layers)),
        logits_cap=config.positive_or_zero("final_logit_softcapping") or None,
    )


def attention(config: Config, index: int) -> SelfAttention:
    slides = llama.slides(config, index, (index + 1) % config.count("sliding_window_pattern") != 0)
    plain = llama.attention(_with_rope_of(config, slides), index)
    return replace(
        qwen3.with_head_norms(config, index, plain, offset=1),
        scale=config.positive("query_pre_attn_scalar") ** -0.5,
        window=llama.window(config) if slides else None,
    )


def mlp(config: Config, index: int) -> Mlp:
    return replace(llama.mlp(config, index), activation="gelu")


def _with_rope_of(config: Config, slides: bool) -> Config:
    """Older files have `rope_scaling` and `rope_theta` for the full layers alone."""
    ropes = config.section("rope_parameters")
    ropes.refuse_keys_other_than(("full_attention", "sliding_attention"))
    if slides:
        local = config.replaced(rope_theta=config.positive("rope_local_base_freq"))
        return with_rope(local, ropes.section("sliding_attention"))
    full = ropes.section("full_attention")
    theta = full.positive("rope_theta", default=config.positive("rope_theta"))
    return config.replaced(rope_parameters=full, rope_theta=theta)
