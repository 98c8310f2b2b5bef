"""Builds an engine for a model, and says what was chosen."""

import os

from paceline.engine.engine import Engine
from paceline.engine.sizing import open_fitted, size_check, size_text
from paceline.engine.starting_cost import starting_cost
from paceline.models import load_model
from paceline.models.weights.checkpoint import quantized_types
from paceline.runners import cache_bytes_per_token, packed_bytes
from paceline.runners.cpu.formats import EXACT_TYPES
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
    weights = _weights_text(engine)
    place = f"CPU ({engine.instruction_set}) with {_count(config.threads, 'thread')} and {weights}"
    taken = ", taken only as it is used"
    if engine.device == "cuda":
        place, taken = f"GPU ({engine.instruction_set}) in bfloat16", ""
    typical = min(_TYPICAL_REQUEST_TOKENS, engine.max_model_len)
    in_cache = cache_tokens // typical
    bound = "the cache is the limit" if in_cache < seats else "seats are the limit"
    return [
        f"Serving {engine.model.name} on the {place}.",
        *_widening(engine),
        f"The batch has {_count(seats, 'seat')} and the cache holds {cache_tokens:,} tokens "
        f"({size_text(cache_tokens * token_bytes)}{taken}).",
        f"Requests of {typical} tokens that fit at once: {min(in_cache, seats)} ({bound}).",
        f"A prompt and its answer may have {engine.max_model_len:,} tokens, and "
        f"{_count(config.max_concurrent_requests, 'request')} may be running or queued.",
        *explain_policy(config, engine.cost),
    ]


def _weights_text(engine: Engine) -> str:
    if engine.config.quantization == "none":
        return "float32 arithmetic"
    exact = [dtype for dtype in quantized_types(engine.model.description) if dtype in EXACT_TYPES]
    return f"weights as stored ({', '.join(exact)})" if exact else "int8 weights"


def _widening(engine: Engine) -> list[str]:
    """A user who chose a small file must learn why it takes more memory than its size."""
    description, quantization = engine.model.description, engine.config.quantization
    widened = quantized_types(description)
    if engine.device == "cuda":
        why, size_bytes = "the GPU takes only bfloat16", 2 * description.parameters
    elif quantization == "none":
        why, size_bytes = "--quantization is none", packed_bytes(description, quantization)
    else:
        widened = [dtype for dtype in widened if dtype not in EXACT_TYPES]
        why = "they have no kernel of their own, as Q4_K has"
        size_bytes = packed_bytes(description, quantization) if widened else 0
    if not widened:
        return []
    stored_bytes = sum(tensor.size_bytes for tensor in {*engine.model.checkpoint.values()})
    return [
        f"Weights in {', '.join(widened)} are widened, because {why}: the model takes "
        f"{size_text(size_bytes)} of memory, and {size_text(stored_bytes)} on the disk."
    ]


def _count(number: int | None, noun: str) -> str:
    return f"{number or 'any number of'} {noun}{'' if number == 1 else 's'}"
