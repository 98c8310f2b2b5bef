"""The text model of the Gemma 4 that has no towers: no second embedding, and no experts."""

from paceline.models.config import Config
from paceline.models.description import ModelDescription
from paceline.models.families import gemma4

ARCHITECTURES = ("Gemma4UnifiedForCausalLM",)
DEFAULTS = gemma4.DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024}


def describe(config: Config) -> ModelDescription:
    return gemma4.describe(config.replaced(hidden_size_per_layer_input=0, enable_moe_block=False))
