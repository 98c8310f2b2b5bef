"""What a runner must know about a model, read from its Hugging Face config."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.errors import PacelineError
from paceline.models.families import FAMILIES, Family
from paceline.models.files import read_json

_FLOAT32_MAX = float(np.finfo(np.float32).max)

# Keys that change the arithmetic, with the values that the runners compute. Any other value would
# give fluent nonsense, so it is refused. A key that is absent or null has its supported value.
_SUPPORTED: Mapping[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (None,),
    "quantization": (None,),  # as MLX writes it
}
_SUPPORTED_ROPE: Mapping[str, tuple[object, ...]] = {
    "rope_type": ("default", "llama3"),
    "type": ("default", "llama3"),  # the older spelling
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
    query_key_value_bias: bool = False
    query_key_norm: bool = False  # whether each head's query and key are normalised before rope

    @property
    def parameters(self) -> int:
        """How many weights the model has; a tied output layer adds none."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        layer = (attention + 3 * self.intermediate_size + 2) * self.hidden_size
        if self.query_key_value_bias:
            layer += (self.heads + 2 * self.kv_heads) * self.head_dim
        if self.query_key_norm:
            layer += 2 * self.head_dim
        tables = self.vocab_size * (1 if self.tied_output else 2)
        return self.layers * layer + (tables + 1) * self.hidden_size


def read_description(path: Path, model: str) -> ModelDescription:
    """Describe the model whose config is at `path`, or say which key stands in the way."""
    config = read_json(path)
    try:
        return _describe(config)
    except PacelineError as error:
        raise PacelineError(f"cannot run {model}: in {path.name}, {error}") from None


def _describe(config: Mapping[str, Any]) -> ModelDescription:
    """The defaults here are those of transformers, which leaves such keys out of some files."""
    _require_one_of(tuple(FAMILIES), config.get("model_type"), "model_type")
    family = FAMILIES[config["model_type"]]
    config = {**family.defaults, **config}
    architectures = tuple([name] for name in family.architectures)
    _refuse_unsupported(config, {"architectures": architectures, **_SUPPORTED})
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
        context_tokens=_context_tokens(config, family),
        norm_eps=_positive(config, "rms_norm_eps", default=1e-6),
        rope_frequencies=_rope_frequencies(config, head_dim),
        tied_output=_flag(config, "tie_word_embeddings"),
        query_key_value_bias=family.query_key_value_bias,
        query_key_norm=family.query_key_norm,
    )


def _context_tokens(config: Mapping[str, Any], family: Family) -> int:
    """Up to its length, a sliding window hides nothing, so the runners need not know of it."""
    context = _count(config, "max_position_embeddings")
    slides = family.window == "always" or (
        family.window == "if use_sliding_window" and _flag(config, "use_sliding_window")
    )
    return min(context, _count(config, "sliding_window", default=context)) if slides else context


def _rope_frequencies(config: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    """Round to float32 wherever transformers does, since position multiplies any difference."""
    # Older files have `rope_theta` beside `rope_scaling`; newer ones, `rope_parameters`.
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if not isinstance(rope, dict):
        raise PacelineError(f"{key} must be an object, not {_show(rope)}")
    theta = _positive(config, "rope_theta", default=10_000.0)
    try:
        _refuse_unsupported(rope, _SUPPORTED_ROPE)
        theta = _positive(rope, "rope_theta", default=theta)
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        periods = float(np.float32(theta)) ** exponents.astype(np.float64)
        frequencies = np.reciprocal(periods.astype(np.float32))
        if (rope.get("rope_type") or rope.get("type")) == "llama3":
            frequencies = _stretched(frequencies, rope)
    except PacelineError as error:
        raise PacelineError(f"{key}.{error}") from None
    return tuple(frequencies.tolist())


def _stretched(frequencies: NDArray[np.float32], rope: Mapping[str, Any]) -> NDArray[np.float32]:
    """Llama 3's longer context: a frequency that turned only a little within the original context
    is slowed by `factor`, one that turned often is kept, and those between are blended."""
    factor = _positive(rope, "factor")
    few_turns, many_turns = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    original_context = _positive(rope, "original_max_position_embeddings")
    if many_turns <= few_turns:
        raise PacelineError("high_freq_factor must be greater than low_freq_factor")
    turns = original_context / (2 * np.pi / frequencies)
    kept = np.clip((turns - few_turns) / (many_turns - few_turns), 0, 1)
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies, np.float32)


def _refuse_unsupported(
    config: Mapping[str, Any], supported: Mapping[str, tuple[object, ...]]
) -> None:
    for key, values in supported.items():
        if config.get(key) is not None:
            _require_one_of(values, config[key], key)


def _require_one_of(values: tuple[object, ...], value: object, key: str) -> None:
    if value not in values:
        *others, last = map(_show, values)
        listed = f"{', '.join(others)} or {last}" if others else last
        raise PacelineError(f"{key} is {_show(value)}, and only {listed} is supported")


def _count(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = _positive(config, key, default)
    if not value.is_integer():
        raise PacelineError(f"{key} must be a whole number, not {value}")
    return int(value)


def _positive(config: Mapping[str, Any], key: str, default: float | None = None) -> float:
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
