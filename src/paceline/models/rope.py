"""A config's rotary embedding, with the scaling that stretches it over a longer context."""

import numpy as np
from numpy.typing import NDArray

from paceline.models.config import Config
from paceline.models.description import Rope

Frequencies = NDArray[np.float32]

_TYPES = ("default", "llama3")


def read_rope(config: Config, head_dim: int) -> Rope:
    """Round to float32 wherever transformers does, since position multiplies any difference."""
    # Older files have `rope_theta` beside `rope_scaling`; newer ones, `rope_parameters`.
    rope = config.section("rope_scaling")
    if rope.is_empty():
        rope = config.section("rope_parameters")
    kind = rope.one_of("rope_type" if "rope_type" in rope else "type", _TYPES, "default")
    for where in (config, rope):
        where.refuse_other_than({"partial_rotary_factor": (1,)})
    theta = rope.positive("rope_theta", default=config.positive("rope_theta", default=10_000.0))
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
    periods = float(np.float32(theta)) ** exponents.astype(np.float64)
    frequencies = np.reciprocal(periods.astype(np.float32))
    if kind == "llama3":
        frequencies = _llama3(frequencies, rope)
    return Rope(tuple(frequencies.tolist()))


def _llama3(frequencies: Frequencies, rope: Config) -> Frequencies:
    """A frequency that turned only a little within the original context is slowed by `factor`,
    one that turned often is kept, and those between are blended."""
    factor = rope.positive("factor")
    few_turns, many_turns = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    original_context = rope.positive("original_max_position_embeddings")
    if many_turns <= few_turns:
        raise rope.error("high_freq_factor", "must be greater than low_freq_factor")
    turns = original_context / (2 * np.pi / frequencies)
    kept = np.clip((turns - few_turns) / (many_turns - few_turns), 0, 1)
    return np.asarray((1 - kept) * frequencies / factor + kept * frequencies, np.float32)
