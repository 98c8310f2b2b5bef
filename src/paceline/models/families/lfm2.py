"""LFM2: gated short convolutions among layers of attention with Qwen3's norms."""

import math
from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import (
    Mixer,
    Mlp,
    ModelDescription,
    SelfAttention,
    ShortConvolution,
    Weight,
)
from paceline.models.families import llama, qwen3

ARCHITECTURES = ("Lfm2ForCausalLM",)
DEFAULTS = {
    "max_position_embeddings": 128_000,
    "num_key_value_heads": 8,
    "norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "intermediate_size": 12_288,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}


def describe(config: Config) -> ModelDescription:
    config.refuse_other_than({"conv_bias": (False,), "block_use_swiglu": (True,)})
    config = config.replaced(rms_norm_eps=config.positive("norm_eps"))
    model = llama.decoder(config, mixer, mlp)
    hidden = model.hidden_size
    layers = tuple(
        replace(
            layer,
            mixer_norm=llama.norm(config, f"model.layers.{index}.operator_norm", hidden),
            feed_forward_norm=llama.norm(config, f"model.layers.{index}.ffn_norm", hidden),
        )
        for index, layer in enumerate(model.layers)
    )
    return replace(
        model,
        layers=layers,
        final_norm=llama.norm(config, "model.embedding_norm", hidden),
        tied_output=config.flag("tie_embedding", default=model.tied_output),
    )


def mixer(config: Config, index: int) -> Mixer:
    if "layer_types" in config:
        attends = config.for_layer("layer_types", index, ("conv", "full_attention")) != "conv"
    else:
        attends = "full_attn_idxs" not in config or index in config.indices("full_attn_idxs")
    return attention(config, index) if attends else convolution(config, index)


def attention(config: Config, index: int) -> SelfAttention:
    plain = qwen3.with_head_norms(config, index, llama.attention(config, index), name="layernorm")
    name = f"model.layers.{index}.self_attn.out_proj.weight"
    return replace(plain, output=replace(plain.output, name=name))


def convolution(config: Config, index: int) -> ShortConvolution:
    hidden, prefix = config.count("hidden_size"), f"model.layers.{index}.conv"
    inputs = Weight(f"{prefix}.in_proj.weight", (3 * hidden, hidden))
    input_gate, output_gate, value = inputs.split(hidden, hidden, hidden)
    return ShortConvolution(
        input_gate=input_gate,
        output_gate=output_gate,
        value=value,
        convolution=llama.convolution(config, f"{prefix}.conv", hidden, "conv_L_cache"),
        output=Weight(f"{prefix}.out_proj.weight", (hidden, hidden)),
    )


def mlp(config: Config, index: int) -> Mlp:
    hidden, inner = config.count("hidden_size"), _intermediate_size(config)
    prefix = f"model.layers.{index}.feed_forward"
    return Mlp(
        gate=Weight(f"{prefix}.w1.weight", (inner, hidden)),
        up=Weight(f"{prefix}.w3.weight", (inner, hidden)),
        down=Weight(f"{prefix}.w2.weight", (hidden, inner)),
    )


def _intermediate_size(config: Config) -> int:
    size = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim"):
        return size
    size = 2 * size // 3
    if multiplier := config.positive_or_zero("block_ffn_dim_multiplier"):
        unit = config.count("block_multiple_of")
        return unit * math.ceil(int(multiplier * size) / unit)
    return size
