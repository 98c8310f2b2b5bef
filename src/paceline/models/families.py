"""The model families, each as its differences from Llama. No runner knows a family by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Family:
    architectures: tuple[str, ...]
    defaults: Mapping[str, int]  # what transformers assumes for a key that config.json leaves out
    query_key_value_bias: bool = False
    query_key_norm: bool = False
    # When the config's `sliding_window` counts. Qwen names one even though it is switched off.
    window: Literal["never", "always", "if use_sliding_window"] = "never"


_QWEN_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
}

FAMILIES: Mapping[str, Family] = {
    "llama": Family(("LlamaForCausalLM", "LLaMAForCausalLM"), {"max_position_embeddings": 2048}),
    "mistral": Family(
        ("MistralForCausalLM",),
        {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
        window="always",
    ),
    "qwen2": Family(
        ("Qwen2ForCausalLM",),
        _QWEN_DEFAULTS,
        query_key_value_bias=True,
        window="if use_sliding_window",
    ),
    "qwen3": Family(
        ("Qwen3ForCausalLM",),
        _QWEN_DEFAULTS | {"head_dim": 128},
        query_key_norm=True,
        window="if use_sliding_window",
    ),
}
"""By the config's `model_type`."""
