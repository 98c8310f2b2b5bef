"""A config's rotary embedding, with the scaling that stretches it over a longer context.

Frequencies are rounded to float32 where transformers rounds them, since position multiplies any
difference. None depends on a text's length, or the size of a chunk would change the answer.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from paceline.models.config import Config
from paceline.models.description import Layer, ModelDescription, Rope, SelfAttention

Frequencies = NDArray[np.float32]

# "dynamic" changes nothing until a text is longer than max_position_embeddings, which none can be.
_TYPES = ("default", "dynamic", "linear", "llama3", "longrope", "yarn")

_ORIGINAL = "original_max_position_embeddings"
# Models add keys of their own to these two scalings, and those change the answer.
_SHARED_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "attention_factor",
    _ORIGINAL,
}
_YARN_KEYS = {"beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "finetuned"}
_LONGROPE_KEYS = {"long_factor", "short_factor"}


def read_rope(config: Config, head_dim: int) -> Rope:
    """Rope over the whole head."""
    for where in (config, rope_section(config)):
        where.refuse_other_than({"partial_rotary_factor": (1,)})
    return rope_of_type(rope_type(config), config, head_dim)


def read_partial_rope(config: Config, head_dim: int, kind: str | None = None) -> Rope:
    """Rope over the first `partial_rotary_factor` of a head, as if that were the whole."""
    key = "partial_rotary_factor"
    turned = int(head_dim * rope_section(config).positive(key, config.positive(key, default=1)))
    if turned % 2 or not 0 < turned <= head_dim:
        raise config.error(
            key, f"must give an even part of a head's {head_dim} values, not {turned}"
        )
    return rope_of_type(kind or rope_type(config), config, turned)


def read_proportional_rope(config: Config, head_dim: int) -> Rope:
    """The type "proportional" has the whole head's frequencies, of which all but the first
    `partial_rotary_factor` are 0. Any other type is read as usual."""
    if rope_type(config, (*_TYPES, "proportional")) != "proportional":
        return read_rope(config, head_dim)
    rope, pairs = rope_section(config), head_dim // 2
    turned = int(rope.positive("partial_rotary_factor", default=1) * pairs)
    if turned > pairs:
        raise rope.error("partial_rotary_factor", "must be at most 1")
    whole = rope_of_type("linear" if "factor" in rope else "default", config, head_dim)
    return Rope(whole.frequencies[:turned] + (0.0,) * (pairs - turned))


def with_rope(config: Config, section: Config) -> Config:
    """`config`, as if `section` were its only rope."""
    return config.replaced(rope_parameters=section, rope_scaling=None)


def for_context(model: ModelDescription, tokens: int) -> ModelDescription:
    """The model as it runs where no sequence is longer than `tokens`, which settles LongRoPE."""

    def settled(layer: Layer) -> Layer:
        mixer = layer.mixer
        if isinstance(mixer, SelfAttention) and mixer.rope and tokens <= mixer.rope.short_tokens:
            short = Rope(mixer.rope.short_frequencies, mixer.rope.scale)
            return replace(layer, mixer=replace(mixer, rope=short))
        return layer

    return replace(model, layers=tuple(map(settled, model.layers)))


def context_tokens(config: Config) -> int:
    context, rope = config.count("max_position_embeddings"), rope_section(config)
    if "factor" in rope and rope_type(config) == "yarn":
        # Qwen has its users turn YaRN on, and leave max_position_embeddings as it was.
        return max(context, int(rope.positive("factor") * _original_context(config)))
    return context


def rope_section(config: Config) -> Config:
    """Older files have `rope_theta` beside `rope_scaling`; newer ones, `rope_parameters`."""
    older = config.section("rope_scaling")
    return config.section("rope_parameters") if older.is_empty() else older


def rope_type(config: Config, supported: tuple[str, ...] = _TYPES) -> str:
    rope = rope_section(config)
    return str(rope.one_of("rope_type" if "rope_type" in rope else "type", supported, "default"))


def rope_of_type(kind: str, config: Config, turned_values: int) -> Rope:
    rope, scale = rope_section(config), 1.0
    theta = rope.positive("rope_theta", default=config.positive("rope_theta", default=10_000.0))
    exponents = np.arange(0, turned_values, 2, dtype=np.float32) / np.float32(turned_values)
    periods = (float(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = np.reciprocal(periods)
    if kind == "linear":
        frequencies /= rope.positive("factor")
    elif kind == "llama3":
        frequencies = _llama3(frequencies, config)
    elif kind == "yarn":
        frequencies, scale = _yarn(periods, theta, config)
    elif kind == "longrope":
        return _longrope(periods, config)
    return Rope(tuple(frequencies.tolist()), scale)


def _llama3(frequencies: Frequencies, config: Config) -> Frequencies:
    """A frequency that turned only a little within the original context is slowed by `factor`,
    one that turned often is kept, and those between are blended."""
    rope = rope_section(config)
    factor = rope.positive("factor")
    few_turns, many_turns = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if many_turns <= few_turns:
        raise rope.error("high_freq_factor", "must be greater than low_freq_factor")
    turns = _original_context(config) / (2 * np.pi / frequencies)
    kept = np.clip((turns - few_turns) / (many_turns - few_turns), 0, 1)
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies, np.float32)


def _yarn(periods: Frequencies, theta: float, config: Config) -> tuple[Frequencies, float]:
    """As Llama 3, but the blend goes by a frequency's index, and attention is made sharper."""
    rope, original = rope_section(config), _original_context(config)
    rope.refuse_keys_other_than(_SHARED_KEYS | _YARN_KEYS)
    factor, pairs = _stretch(config), len(periods)
    if theta <= 1:
        raise rope.error("rope_theta", "must be more than 1 for YaRN")

    def index_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), theta)

    first = index_that_turns(rope.positive("beta_fast", default=32))
    last = index_that_turns(rope.positive("beta_slow", default=1))
    if rope.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    frequencies = (1 - kept) * np.reciprocal(factor * periods) + kept * np.reciprocal(periods)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    scale = sharpening(1)
    if "mscale" in rope and "mscale_all_dim" in rope:
        scale = sharpening(rope.positive("mscale")) / sharpening(rope.positive("mscale_all_dim"))
    return np.asarray(frequencies, np.float32), rope.positive("attention_factor", default=scale)


def _longrope(periods: Frequencies, config: Config) -> Rope:
    """Each frequency has a short factor and a long one. transformers changes to the long ones at
    every position once a text outgrows the original context, which would void its cache. So the
    choice is made once, by `for_context`."""
    rope, original = rope_section(config), _original_context(config)
    rope.refuse_keys_other_than(_SHARED_KEYS | _LONGROPE_KEYS)

    def slowed(key: str) -> tuple[float, ...]:
        factors = np.array(rope.positives(key, len(periods)), np.float32)
        return tuple(np.reciprocal(factors * periods).tolist())

    implied = math.sqrt(1 + math.log(max(_stretch(config), 1), max(original, 2)))
    scale, short = rope.positive("attention_factor", default=implied), slowed("short_factor")
    if config.count("max_position_embeddings") <= original:
        return Rope(short, scale)
    return Rope(slowed("long_factor"), scale, short, original)


def _original_context(config: Config) -> int:
    where = config if _ORIGINAL in config else rope_section(config)
    return where.count(_ORIGINAL, default=config.count("max_position_embeddings"))


def _stretch(config: Config) -> float:
    implied = config.count("max_position_embeddings") / _original_context(config)
    return rope_section(config).positive("factor", default=implied)
