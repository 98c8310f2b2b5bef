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
    return llama.decoder(config, attention, llama.mlp)


def attention(config: Config, index: int) -> SelfAttention:
    if "no_rope_layers" in config:  # despite its name, 1 means that a layer has rope
        has_rope = config.for_layer("no_rope_layers", index, (0, 1))
    else:
        has_rope = (index + 1) % config.count("no_rope_layer_interval") != 0
    plain = llama.attention(config, index)
    slides = llama.slides(config, index, config.flag("use_sliding_window") and not has_rope)
    window = llama.window(config) if slides else None
    return replace(plain, rope=plain.rope if has_rope else None, window=window)
