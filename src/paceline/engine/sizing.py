"""Fills in the settings that depend on the model and on what this process has been granted."""

from dataclasses import replace

from paceline.errors import PacelineError
from paceline.machine import granted_cpus, granted_memory_bytes
from paceline.models import ModelDescription
from paceline.records import BLOCK_TOKENS
from paceline.runners import cache_bytes_per_token
from paceline.settings import Settings

_PROGRAM_BYTES = 200 * 2**20  # Python, the tokenizer and a step's working space
_LEAST_CACHE_TOKENS = 256  # a default below this would start, and then refuse ordinary prompts
_BYTES_PER_WEIGHT = {"int8": 1.07, "none": 4.0}  # int8 has its scales beside it


def fit(settings: Settings, model: ModelDescription) -> Settings:
    """Resolve `settings`, and give them threads, a cache and a context, or say why none fit."""
    settings = settings.resolved()
    context = settings.max_model_len or model.context_tokens
    if context > model.context_tokens:
        raise PacelineError(
            f"--max-model-len {context} is more than the {model.context_tokens} tokens that this "
            "model was trained for; lower it, or leave it out"
        )
    cache_tokens = _cache_tokens(settings, model, context)
    return replace(
        settings,
        threads=settings.threads or granted_cpus(),
        kv_cache_tokens=cache_tokens,
        max_model_len=min(context, cache_tokens),
    )


def _cache_tokens(settings: Settings, model: ModelDescription, context: int) -> int:
    assert settings.quantization and settings.max_num_seqs
    granted = granted_memory_bytes()
    token_bytes = cache_bytes_per_token(model, settings.quantization)
    needed = _PROGRAM_BYTES + int(model.parameters * _BYTES_PER_WEIGHT[settings.quantization])
    room_tokens = (granted - needed) // token_bytes
    least_tokens = min(settings.kv_cache_tokens or context, _LEAST_CACHE_TOKENS)
    if room_tokens < least_tokens:
        int8 = ", --quantization int8" if settings.quantization == "none" else ""
        raise PacelineError(
            f"this model needs about {size_text(needed + least_tokens * token_bytes)} of memory, "
            f"and {size_text(granted)} is granted; use a smaller model{int8} or more memory"
        )
    if settings.kv_cache_tokens and settings.kv_cache_tokens > room_tokens:
        raise PacelineError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs "
            f"{size_text(settings.kv_cache_tokens * token_bytes)}, more than the model leaves of "
            f"the {size_text(granted)} granted; give at most {room_tokens}"
        )
    usable_tokens = settings.max_num_seqs * -(-context // BLOCK_TOKENS) * BLOCK_TOKENS
    default = min(granted // 4 // token_bytes, room_tokens, usable_tokens)
    return max((settings.kv_cache_tokens or default) // BLOCK_TOKENS, 1) * BLOCK_TOKENS


def size_text(size_bytes: int) -> str:
    if size_bytes >= 2**30:
        return f"{size_bytes / 2**30:.1f} GiB"
    return f"{size_bytes / 2**20:.0f} MiB"
