"""Gemma 4: Gemma 3 with plain norms, norms on values, larger heads in its full layers and a scale
on each layer. The E sizes add a second embedding, and their last layers reuse keys and values.
Larger ones take keys as values, or have experts beside the MLP."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import (
    Experts,
    FeedForward,
    MlpAndExperts,
    ModelDescription,
    Norm,
    PerLayerEmbedding,
    PerLayerInput,
    SelfAttention,
    Weight,
)
from paceline.models.families import gemma3, llama, qwen3
from paceline.models.rope import (
    read_proportional_rope,
    with_rope,
)

ARCHITECTURES = ("Gemma4ForCausalLM",)
DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "per_layer_config": None,
    "hidden_act": None,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 10_000.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1_000_000.0,
        },
    },
}


def describe(config: Config) -> ModelDescription:
    # With "vision", only an image's tokens see ahead.
    config.refuse_other_than({"use_bidirectional_attention": ("vision",), "rope_scaling": (None,)})
    model = gemma3.as_gemma(config, llama.decoder(config, attention, feed_forward))
    layers = tuple(
        replace(layer, output_scale=Weight(f"model.layers.{index}.layer_scalar", (1,)))
        for index, layer in enumerate(model.layers)
    )
    unused = frozenset(
        f"model.layers.{index}.self_attn.{name}.weight"
        for index in range(_first_reusing_layer(config), len(layers))
        for name in ("k_proj", "v_proj", "k_norm")
    )
    model = replace(model, layers=layers, unused=unused)
    size = config.count_or_zero("hidden_size_per_layer_input", most=4096)
    return with_per_layer_inputs(config, model, size) if size else model


def attention(config: Config, index: int) -> SelfAttention:
    slides = _slides(config, index)
    ropes = config.section("rope_parameters")
    own_rope = ropes.section("sliding_attention" if slides else "full_attention")
    own_rope.positive("rope_theta")  # which has no default here
    plain = llama.attention(
        with_rope(_with_heads_of(config, index), own_rope), index, read_proportional_rope
    )
    block = replace(
        qwen3.with_head_norms(config, index, plain),
        scale=1.0,
        window=llama.window(config) if slides else None,
    )
    if index < _first_reusing_layer(config):
        value = None if config.flag("attention_k_eq_v") and not slides else block.value
        eps = config.positive("rms_norm_eps", default=1e-6)
        return replace(block, value=value, value_norm_eps=eps)

    alike = [i for i in range(_first_reusing_layer(config)) if _slides(config, i) == slides]
    source = attention(config, alike[-1]) if alike else None
    if not source or (source.kv_heads, source.head_dim) != (block.kv_heads, block.head_dim):
        raise config.error("num_kv_shared_layers", f"leaves layer {index} none of its kind to use")
    return replace(block, key=None, value=None, key_norm=None, kv_layer=alike[-1])


def feed_forward(config: Config, index: int) -> FeedForward:
    if config.flag("use_double_wide_mlp") and index >= _first_reusing_layer(config):
        config = config.replaced(intermediate_size=2 * config.count("intermediate_size"))
    mlp = gemma3.mlp(config, index)
    if not config.flag("enable_moe_block"):
        return mlp

    def norm(name: str) -> Norm:
        return llama.norm(config, f"model.layers.{index}.{name}", config.count("hidden_size"))

    return MlpAndExperts(
        mlp=mlp,
        mlp_output_norm=norm("post_feedforward_layernorm_1"),
        experts_norm=norm("pre_feedforward_layernorm_2"),
        experts=experts(config, index),
        experts_output_norm=norm("post_feedforward_layernorm_2"),
    )


def experts(config: Config, index: int) -> Experts:
    count, prefix = config.count("num_experts", most=llama.MAX_EXPERTS), f"model.layers.{index}"
    hidden, inner = config.count("hidden_size"), config.count("moe_intermediate_size")
    mlps = (llama.mlp_named(f"{prefix}.experts.{i}", hidden, inner) for i in range(count))
    eps = config.positive("rms_norm_eps", default=1e-6)
    return Experts(
        router=Weight(f"{prefix}.router.proj.weight", (count, hidden)),
        experts=tuple(replace(mlp, activation="gelu") for mlp in mlps),
        experts_per_token=config.count("top_k_experts", most=count),
        renormalize=True,
        router_norm=Norm(Weight(f"{prefix}.router.scale", (hidden,)), eps),
        router_scale=hidden**-0.5,
        expert_scales=Weight(f"{prefix}.router.per_expert_scale", (count,)),
    )


def with_per_layer_inputs(config: Config, model: ModelDescription, size: int) -> ModelDescription:
    config.refuse_other_than({"vocab_size_per_layer_input": (model.vocab_size,)})
    hidden, count = model.hidden_size, len(model.layers)
    projections = Weight("model.per_layer_model_projection.weight", (count * size, hidden))
    layers = []
    for index, projection in enumerate(projections.split(*[size] * count)):
        prefix = f"model.layers.{index}"
        block = PerLayerInput(
            projection=projection,
            gate=Weight(f"{prefix}.per_layer_input_gate.weight", (size, hidden)),
            output=Weight(f"{prefix}.per_layer_projection.weight", (hidden, size)),
            output_norm=llama.norm(config, f"{prefix}.post_per_layer_input_norm", hidden),
        )
        layers.append(replace(model.layers[index], per_layer_input=block))
    embedding = PerLayerEmbedding(
        size=size,
        table=Weight("model.embed_tokens_per_layer.weight", (model.vocab_size, count * size)),
        norm=llama.norm(config, "model.per_layer_projection_norm", size),
        activation="gelu",
    )
    return replace(model, layers=tuple(layers), per_layer_embedding=embedding)


def _slides(config: Config, index: int) -> bool:
    """transformers makes the last layer a full one, whatever the config says."""
    last = index == config.count("num_hidden_layers") - 1
    return llama.slides(config, index, default=(index + 1) % 6 != 0) and not last


def _first_reusing_layer(config: Config) -> int:
    layers = config.count("num_hidden_layers")
    return layers - config.count_or_zero("num_kv_shared_layers", most=layers)


def _with_heads_of(config: Config, index: int) -> Config:
    """The published files have keys for the full layers, and transformers saves an object."""
    head_dim, kv_heads = config.count("head_dim"), config.count("num_key_value_heads")
    if "per_layer_config" in config:
        own = config.section("per_layer_config").section_for_layer(index)
        own.refuse_keys_other_than(("head_dim", "num_key_value_heads"))
        head_dim = own.count("head_dim", default=head_dim)
        kv_heads = own.count("num_key_value_heads", default=kv_heads)
    elif not _slides(config, index):
        head_dim = config.count("global_head_dim")
        if config.flag("attention_k_eq_v"):
            kv_heads = config.count("num_global_key_value_heads", default=kv_heads)
    return config.replaced(head_dim=head_dim, num_key_value_heads=kv_heads)
