"""How a model's makers want it to be sampled, and where its answers end."""

from pathlib import Path

from paceline.constraints import Probability, RepetitionPenalty, Temperature, TopK, checked
from paceline.errors import PacelineError
from paceline.models.files import CONFIG, GENERATION_CONFIG, read_json

_SAMPLING_KEYS = {
    "temperature": Temperature,
    "top_k": TopK,
    "top_p": Probability,
    "min_p": Probability,
    "repetition_penalty": RepetitionPenalty,
}


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    """The sampling values that the model names, for requests that leave them out."""
    path = folder / GENERATION_CONFIG
    config = read_json(path, optional=True)
    defaults = {
        key: checked(f"{key} in {path}", kind, config[key])
        for key, kind in _SAMPLING_KEYS.items()
        if config.get(key) is not None
    }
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
