"""Llama and SmolLM2. The other families take these parts, and change what differs."""

from collections.abc import Callable

import numpy as np

from paceline.models.config import Config
from paceline.models.description import (
    FeedForward,
    Layer,
    Mixer,
    Mlp,
    ModelDescription,
    Norm,
    Rope,
    SelfAttention,
    Weight,
)
from paceline.models.rope import context_tokens, read_rope

ARCHITECTURES = ("LlamaForCausalLM", "LLaMAForCausalLM")
DEFAULTS = {"max_position_embeddings": 2048}

MAX_LAYERS = 512
MAX_EXPERTS = 1024
MAX_TAPS = 8


def describe(config: Config) -> ModelDescription:
    return decoder(config, attention, mlp)


def decoder(
    config: Config,
    mixer: Callable[[Config, int], Mixer],
    feed_forward: Callable[[Config, int], FeedForward],
    norm_offset: float = 0.0,
) -> ModelDescription:
    """The whole model, from functions that give the two blocks of the layer with an index."""
    hidden, vocab_size = config.count("hidden_size"), config.count("vocab_size")
    layers = tuple(
        Layer(
            norm(config, f"model.layers.{index}.input_layernorm", hidden, norm_offset),
            mixer(config, index),
            norm(config, f"model.layers.{index}.post_attention_layernorm", hidden, norm_offset),
            feed_forward(config, index),
        )
        for index in range(config.count("num_hidden_layers", most=MAX_LAYERS))
    )
    return ModelDescription(
        hidden_size=hidden,
        vocab_size=vocab_size,
        context_tokens=context_tokens(config),
        embedding=Weight("model.embed_tokens.weight", (vocab_size, hidden)),
        layers=layers,
        final_norm=norm(config, "model.norm", hidden, norm_offset),
        output=Weight("lm_head.weight", (vocab_size, hidden)),
        tied_output=config.flag("tie_word_embeddings"),
    )


def attention(
    config: Config, index: int, rope: Callable[[Config, int], Rope] = read_rope
) -> SelfAttention:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", default=heads)
    head_dim = config.count("head_dim", default=hidden // heads)
    if heads % kv_heads:
        raise config.error(
            "num_key_value_heads", f"({kv_heads}) must divide num_attention_heads ({heads})"
        )
    if head_dim % 2 or head_dim > 4096:
        raise config.error("head_dim", f"must be even and at most 4096, not {head_dim}")
    prefix = f"model.layers.{index}.self_attn"
    return SelfAttention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        # In float32 throughout: rounded from a double, the last bit of some answers would change.
        scale=float(np.reciprocal(np.sqrt(np.float32(head_dim)))),
        rope=rope(config, head_dim),
        query=Weight(f"{prefix}.q_proj.weight", (heads * head_dim, hidden)),
        key=Weight(f"{prefix}.k_proj.weight", (kv_heads * head_dim, hidden)),
        value=Weight(f"{prefix}.v_proj.weight", (kv_heads * head_dim, hidden)),
        output=Weight(f"{prefix}.o_proj.weight", (hidden, heads * head_dim)),
    )


def mlp(config: Config, index: int) -> Mlp:
    sizes = config.count("hidden_size"), config.count("intermediate_size")
    return mlp_named(f"model.layers.{index}.mlp", *sizes)


def mlp_named(prefix: str, hidden: int, inner: int) -> Mlp:
    return Mlp(
        gate=Weight(f"{prefix}.gate_proj.weight", (inner, hidden)),
        up=Weight(f"{prefix}.up_proj.weight", (inner, hidden)),
        down=Weight(f"{prefix}.down_proj.weight", (hidden, inner)),
    )


def norm(config: Config, name: str, size: int, offset: float = 0.0) -> Norm:
    eps = config.positive("rms_norm_eps", default=1e-6)
    return Norm(Weight(f"{name}.weight", (size,)), eps, offset)


def bias_of(matrix: Weight) -> Weight:
    return Weight(matrix.name.removesuffix("weight") + "bias", matrix.shape[:1])


def window(config: Config) -> int | None:
    """A sliding layer's. One that is as long as the context hides nothing, so it is none."""
    context = context_tokens(config)
    tokens = config.count("sliding_window", default=context)
    return tokens if tokens < context else None


def slides(config: Config, index: int, default: bool) -> bool:
    """Whether `layer_types` makes this a sliding layer."""
    if "layer_types" not in config:
        return default
    kind = config.for_layer("layer_types", index, ("full_attention", "sliding_attention"))
    return bool(kind == "sliding_attention")


def convolution(config: Config, name: str, channels: int, taps_key: str) -> Weight:
    taps = config.count(taps_key, most=MAX_TAPS)
    if taps < 2:
        raise config.error(taps_key, "must be at least 2")
    return Weight(f"{name}.weight", (channels, 1, taps))
