"""How a model's makers want it to be sampled, and where its answers end."""

from collections.abc import Mapping
from pathlib import Path

from paceline.errors import PacelineError
from paceline.models.files import CONFIG, GENERATION_CONFIG, read_json

# The ranges that a request may ask for, so that a default can never be what gets it refused.
_SAMPLING_RANGES: Mapping[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    """The sampling values that the model names, for requests that leave them out."""
    path = folder / GENERATION_CONFIG
    config = read_json(path, optional=True)
    defaults = {key: config[key] for key in _SAMPLING_RANGES if config.get(key) is not None}
    for key, value in defaults.items():
        least, most = _SAMPLING_RANGES[key]
        kind = "whole number" if key == "top_k" else "number"
        in_range = type(value) in (int, float) and least <= value <= most
        if not in_range or (key == "top_k" and value % 1):
            raise PacelineError(
                f"{key} in {path} must be a {kind} from {least} to {most}, not {value!r:.40}"
            )
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def read_end_tokens(folder: Path, tokenizers_end: int | None) -> frozenset[int]:
    """All three places count: chat models often name the end of a turn in only one of them."""
    tokens = set() if tokenizers_end is None else {tokenizers_end}
    for path in (folder / CONFIG, folder / GENERATION_CONFIG):
        given = read_json(path, optional=True).get("eos_token_id")
        for token in given if isinstance(given, list) else [given]:
            if type(token) is int:
                tokens.add(token)
            elif token is not None:
                raise PacelineError(f"eos_token_id in {path} must hold token ids, not {token!r}")
    return frozenset(tokens)
