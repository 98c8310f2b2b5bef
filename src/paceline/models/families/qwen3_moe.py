"""Qwen3 with experts, in all of its layers or in some."""

from paceline.models.config import Config
from paceline.models.description import Experts, Mlp, ModelDescription, Weight
from paceline.models.families import llama, qwen2, qwen3

ARCHITECTURES = ("Qwen3MoeForCausalLM",)
DEFAULTS = qwen2.DEFAULTS | {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}


def describe(config: Config) -> ModelDescription:
    # If it has a window, every layer slides.
    config = config.replaced(max_window_layers=0, layer_types=None)
    return llama.decoder(config, qwen3.attention, feed_forward)


def feed_forward(config: Config, index: int) -> Mlp | Experts:
    if index in config.indices("mlp_only_layers") or (index + 1) % config.count(
        "decoder_sparse_step"
    ):
        return llama.mlp(config, index)
    return experts(config, index)


def experts(config: Config, index: int) -> Experts:
    # The published files use the second name, and transformers saves the first.
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    count, prefix = config.count(key, most=llama.MAX_EXPERTS), f"model.layers.{index}.mlp"
    hidden, inner = config.count("hidden_size"), config.count("moe_intermediate_size")
    return Experts(
        router=Weight(f"{prefix}.gate.weight", (count, hidden)),
        experts=tuple(
            llama.mlp_named(f"{prefix}.experts.{i}", hidden, inner) for i in range(count)
        ),
        experts_per_token=config.count("num_experts_per_tok", most=count),
        renormalize=config.flag("norm_topk_prob"),
    )
