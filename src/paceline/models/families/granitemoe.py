"""Granite with experts. A layer stores all of its experts in two tensors."""

from paceline.models.config import Config
from paceline.models.description import Experts, Mlp, ModelDescription, Weight
from paceline.models.families import granite, llama

ARCHITECTURES = ("GraniteMoeForCausalLM",)
DEFAULTS = granite.DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}


def describe(config: Config) -> ModelDescription:
    return granite.scaled(config, llama.decoder(config, granite.attention, experts))


def experts(config: Config, index: int) -> Experts:
    count = config.count("num_local_experts", most=llama.MAX_EXPERTS)
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
    prefix = f"model.layers.{index}.block_sparse_moe"
    inputs = Weight(f"{prefix}.input_linear.weight", (count, 2 * inner, hidden))
    outputs = Weight(f"{prefix}.output_linear.weight", (count, hidden, inner))
    gates_and_ups, downs = inputs.split(*[inner] * 2 * count), outputs.split(*[hidden] * count)
    return Experts(
        router=Weight(f"{prefix}.router.layer.weight", (count, hidden)),
        experts=tuple(map(Mlp, gates_and_ups[::2], gates_and_ups[1::2], downs)),
        experts_per_token=config.count("num_experts_per_tok", most=count),
        renormalize=True,
    )
