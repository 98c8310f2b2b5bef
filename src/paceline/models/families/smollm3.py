"""SmolLM3: Llama with no rope in some layers, as a rule every fourth."""

from dataclasses import replace

from paceline.models.config import Config
from paceline.models.description import ModelDescription, SelfAttention
from paceline.models.families import llama

ARCHITECTURES = ("SmolLM3ForCausalLM",)
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "rope_theta": 2_000_000.0,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def describe(config: Config) -> ModelDescription:
    return llama.decoder(config, attention, llama.mlp, _slides(config))


def attention(config: Config, index: int) -> SelfAttention:
    if "no_rope_layers" in config:  # despite its name, 1 means that a layer has rope
        has_rope = config.for_layer("no_rope_layers", index, (0, 1))
    else:
        has_rope = (index + 1) % config.count("no_rope_layer_interval") != 0
    plain = llama.attention(config, index)
    return plain if has_rope else replace(plain, rope=None)


def _slides(config: Config) -> bool:
    if "layer_types" not in config:
        return config.flag("use_sliding_window")
    layers, supported = config.count("num_hidden_layers"), ("full_attention", "sliding_attention")
    return "sliding_attention" in {
        config.for_layer("layer_types", index, supported) for index in range(layers)
    }
