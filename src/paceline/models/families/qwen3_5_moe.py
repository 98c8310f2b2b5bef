"""Qwen3.5 with experts, and one more that every token shares."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import Experts, ModelDescription, SharedExpert, Weight
from paceline.models.families import llama, qwen3_5, qwen3_moe

ARCHITECTURES = ("Qwen3_5MoeForCausalLM",)
DEFAULTS = qwen3_5.DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def describe(config: Config) -> ModelDescription:
    config.refuse_other_than({"norm_topk_prob": (True,), "mlp_only_layers": ([],)})
    return llama.decoder(config, qwen3_5.mixer, experts, norm_offset=1)


def experts(config: Config, index: int) -> Experts:
    hidden, inner = config.count("hidden_size"), config.count("shared_expert_intermediate_size")
    name = f"model.layers.{index}.mlp.shared_expert"
    gate = Weight(f"{name}_gate.weight", (1, hidden))
    shared = SharedExpert(llama.mlp_named(name, hidden, inner), gate)
    return replace(qwen3_moe.experts(config, index), renormalize=True, shared=shared)
