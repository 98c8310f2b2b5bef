"""Builds an engine for a model, and says what was chosen."""

import os

from paceline.engine.engine import Engine
from paceline.engine.sizing import open_fitted, size_check, size_text
from paceline.engine.starting_cost import starting_cost
from paceline.models import load_model
from paceline.runners import cache_bytes_per_token
from paceline.scheduling import explain_policy
from paceline.settings import Settings

_TYPICAL_REQUEST_TOKENS = 512


def launch(id_or_folder: str | os.PathLike[str], settings: Settings) -> Engine:
    """Load a model, downloading it if need be, and start its engine."""
    model = load_model(id_or_folder, size_check(settings))
    config, runner = open_fitted(model, settings)
    return Engine(model, settings, config, starting_cost(model, config, runner), runner)


def summary(engine: Engine) -> list[str]:
    """The start-up lines: everything that was decided on the user's behalf, in plain words."""
    config = engine.config
    seats, cache_tokens = config.max_num_seqs, config.kv_cache_tokens
    token_bytes = cache_bytes_per_token(
        engine.model.description, config.quantization, engine.device
    )
    weights = "int8 weights" if config.quantization == "int8" else "float32 arithmetic"
    place = f"CPU ({engine.instruction_set}) with {_count(config.threads, 'thread')} and {weights}"
    taken = ", taken only as it is used"
    if engine.device == "cuda":
        place, taken = f"GPU ({engine.instruction_set}) in bfloat16", ""
    typical = min(_TYPICAL_REQUEST_TOKENS, engine.max_model_len)
    in_cache = cache_tokens // typical
    bound = "the cache is the limit" if in_cache < seats else "seats are the limit"
    return [
        f"Serving {engine.model.name} on the {place}.",
        f"The batch has {_count(seats, 'seat')} and the cache holds {cache_tokens:,} tokens "
        f"({size_text(cache_tokens * token_bytes)}{taken}).",
        f"Requests of {typical} tokens that fit at once: {min(in_cache, seats)} ({bound}).",
        f"A prompt and its answer may have {engine.max_model_len:,} tokens, and "
        f"{_count(config.max_concurrent_requests, 'request')} may be running or queued.",
        *explain_policy(config, engine.cost),
    ]


def _count(number: int | None, noun: str) -> str:
    return f"{number or 'any number of'} {noun}{'' if number == 1 else 's'}"
