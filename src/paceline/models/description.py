"""What a runner must know about a model, read from its Hugging Face config."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paceline.errors import PacelineError
from paceline.models.files import read_json

_FLOAT32_MAX = float(np.finfo(np.float32).max)

# Keys that change the arithmetic, with the values that the runners compute. Any other value would
# give fluent nonsense, so it is refused. A key that is absent or null has its supported value.
_SUPPORTED: Mapping[str, tuple[object, ...]] = {
    "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (None,),
    "quantization": (None,),  # as MLX writes it
}
_SUPPORTED_ROPE: Mapping[str, tuple[object, ...]] = {
    "rope_type": ("default",),
    "type": ("default",),  # the older spelling
    "partial_rotary_factor": (1,),
}


@dataclass(frozen=True, slots=True)
class ModelDescription:
    """A dense decoder: RMS norms, rotary grouped-query attention and a SiLU-gated MLP."""

    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    context_tokens: int
    norm_eps: float
    # Radians per position. Frequency i turns a head's values i and i + head_dim / 2 together.
    rope_frequencies: tuple[float, ...]
    tied_output: bool = False  # whether the embedding is the output layer too

    @property
    def parameters(self) -> int:
        """How many weights the model has; a tied output layer adds none."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        layer = attention + 3 * self.intermediate_size + 2
        tables = self.vocab_size * (1 if self.tied_output else 2)
        return (self.layers * layer + tables + 1) * self.hidden_size


def read_description(path: Path, model: str) -> ModelDescription:
    """Describe the model whose config is at `path`, or say which key stands in the way."""
    config = read_json(path)
    try:
        return _describe_llama(config)
    except PacelineError as error:
        raise PacelineError(f"cannot run {model}: in {path.name}, {error}") from None


def _describe_llama(config: Mapping[str, Any]) -> ModelDescription:
    """The defaults here are those of transformers, which leaves such keys out of some files."""
    if config.get("model_type") != "llama":
        raise PacelineError(
            f"model_type is {_show(config.get('model_type'))}, and only the Llama family "
            '("llama") is supported'
        )
    _refuse_unsupported(config, _SUPPORTED)
    hidden_size = _count(config, "hidden_size")
    heads = _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", default=heads)
    head_dim = _count(config, "head_dim", default=hidden_size // heads)
    if heads % kv_heads:
        raise PacelineError(
            f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})"
        )
    if head_dim % 2 or head_dim > 4096:
        raise PacelineError(f"head_dim must be even and at most 4096, not {head_dim}")
    return ModelDescription(
        layers=_count(config, "num_hidden_layers"),
        hidden_size=hidden_size,
        intermediate_size=_count(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=_count(config, "vocab_size"),
        context_tokens=_count(config, "max_position_embeddings", default=2048),
        norm_eps=_positive(config, "rms_norm_eps", default=1e-6),
        rope_frequencies=_rope_frequencies(_rope_theta(config), head_dim),
        tied_output=_flag(config, "tie_word_embeddings"),
    )


def _rope_theta(config: Mapping[str, Any]) -> float:
    """Older files have `rope_theta` beside `rope_scaling`; newer ones, `rope_parameters`."""
    theta = _positive(config, "rope_theta", default=10_000.0)
    for key in ("rope_parameters", "rope_scaling"):
        rope = config.get(key) or {}
        if not isinstance(rope, dict):
            raise PacelineError(f"{key} must be an object, not {_show(rope)}")
        _refuse_unsupported(rope, _SUPPORTED_ROPE, prefix=f"{key}.")
        theta = _positive(rope, "rope_theta", default=theta)
    return theta


def _rope_frequencies(theta: float, head_dim: int) -> tuple[float, ...]:
    """Round to float32 wherever transformers does, since position multiplies any difference."""
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    periods = float(np.float32(theta)) ** exponents.astype(np.float64)
    return tuple((1 / periods.astype(np.float32)).tolist())


def _refuse_unsupported(
    config: Mapping[str, Any], supported: Mapping[str, tuple[object, ...]], prefix: str = ""
) -> None:
    for key, values in supported.items():
        value = config.get(key)
        if value is not None and value not in values:
            raise PacelineError(
                f"{prefix}{key} is {_show(value)}, and only {_show(values[0])} is supported"
            )


def _count(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = _positive(config, key, default)
    if not value.is_integer():
        raise PacelineError(f"{key} must be a whole number, not {value}")
    return int(value)


def _positive(config: Mapping[str, Any], key: str, default: float | None) -> float:
    value = default if config.get(key) is None else config[key]
    if value is None:
        raise PacelineError(f"{key} is missing")
    if type(value) not in (int, float) or not 0 < value <= _FLOAT32_MAX:
        raise PacelineError(f"{key} must be a positive number, not {_show(value)}")
    return float(value)


def _flag(config: Mapping[str, Any], key: str) -> bool:
    if config.get(key) not in (True, False, None):
        raise PacelineError(f"{key} must be true or false, not {_show(config[key])}")
    return bool(config.get(key))


def _show(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."
