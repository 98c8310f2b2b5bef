"""A config's rotary embedding, with the scaling that stretches it over a longer context.

Frequencies are rounded to float32 where transformers rounds them, since position multiplies any
difference. None depends on a text's length, or the size of a chunk would change the answer.
"""

import math

import numpy as np
from numpy.typing import NDArray

from paceline.models.config import Config
from paceline.models.description import Rope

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


def context_tokens(config: Config) -> int:
    context, rope = config.count("max_position_embeddings"), rope_section(config)
    if "short_factor" in rope:  # LongRoPE
        return min(context, _original_context(config))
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
        frequencies, scale = _longrope(periods, config)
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


def _longrope(periods: Frequencies, config: Config) -> tuple[Frequencies, float]:
    """Each frequency has a factor of its own. Past the original context, the long factors take
    over at every position, which would void a sequence's cache. So the context ends there."""
    rope, original = rope_section(config), _original_context(config)
    rope.refuse_keys_other_than(_SHARED_KEYS | _LONGROPE_KEYS)
    factors = np.array(rope.positives("short_factor", len(periods)), np.float32)
    scale = math.sqrt(1 + math.log(max(_stretch(config), 1), max(original, 2)))
    return np.reciprocal(factors * periods), rope.positive("attention_factor", default=scale)


def _original_context(config: Config) -> int:
    where = config if _ORIGINAL in config else rope_section(config)
    return where.count(_ORIGINAL, default=config.count("max_position_embeddings"))


def _stretch(config: Config) -> float:
    implied = config.count("max_position_embeddings") / _original_context(config)
    return rope_section(config).positive("factor", default=implied)
