"""Fills in the settings that depend on the model and on what this process has been granted."""

from dataclasses import replace

from paceline.errors import PacelineError
from paceline.machine import granted_cpus, granted_memory_bytes
from paceline.models import Model, ModelDescription
from paceline.records import BLOCK_TOKENS
from paceline.runners import (
    Runner,
    cache_bytes_per_token,
    choose_device,
    open_cpu_runner,
    open_gpu_runner,
)
from paceline.settings import Settings

_PROGRAM_BYTES = 200 * 2**20  # Python, the tokenizer and a step's working space
_LEAST_CACHE_TOKENS = 256  # a default below this would start, and then refuse ordinary prompts
_BYTES_PER_WEIGHT = {"int8": 1.07, "none": 4.0}  # int8 has its scales beside it
_GPU_SPARE_BYTES = 256 * 2**20  # for what cuBLAS and the driver load only when a step needs it
_GPU_CACHE_SHARE = 0.9  # of the rest, since steps of other sizes leave gaps in PyTorch's memory


def open_fitted(model: Model, settings: Settings) -> tuple[Settings, Runner]:
    """Load the model onto its device, and return the settings with every choice filled in."""
    settings = replace(settings, device=choose_device(settings))
    if settings.device == "cpu":
        settings = fit(settings, model.description)
        return settings, open_cpu_runner(model, settings)
    # What a GPU has left for the cache is known only once it has loaded and run the model.
    settings = _with_context(settings, model.description)
    runner = open_gpu_runner(model, settings)
    try:
        cache_tokens = _gpu_cache_tokens(settings, model.description, runner.room_bytes())
        runner.allocate(cache_tokens)
    except BaseException:
        runner.close()
        raise
    return _with_cache(settings, cache_tokens), runner


def fit(settings: Settings, model: ModelDescription) -> Settings:
    """Resolve `settings` for the CPU, with threads, a cache and a context, or say why none fit."""
    settings = _with_context(settings, model)
    cache_tokens = _cpu_cache_tokens(settings, model)
    return _with_cache(replace(settings, threads=settings.threads or granted_cpus()), cache_tokens)


def _with_context(settings: Settings, model: ModelDescription) -> Settings:
    context = settings.max_model_len or model.context_tokens
    if context > model.context_tokens:
        raise PacelineError(
            f"--max-model-len {context} is more than the {model.context_tokens} tokens that this "
            "model can attend to; lower it, or leave it out"
        )
    return replace(settings.resolved(), max_model_len=context)


def _with_cache(settings: Settings, cache_tokens: int) -> Settings:
    assert settings.max_model_len
    context = min(settings.max_model_len, cache_tokens)
    return replace(settings, kv_cache_tokens=cache_tokens, max_model_len=context)


def _cpu_cache_tokens(settings: Settings, model: ModelDescription) -> int:
    assert settings.quantization
    granted = granted_memory_bytes()
    token_bytes = cache_bytes_per_token(model, settings.quantization)
    needed = _PROGRAM_BYTES + int(model.parameters * _BYTES_PER_WEIGHT[settings.quantization])
    room_tokens = (granted - needed) // token_bytes
    if room_tokens < (least_tokens := _least_cache_tokens(settings)):
        int8 = ", --quantization int8" if settings.quantization == "none" else ""
        raise PacelineError(
            f"this model needs about {size_text(needed + least_tokens * token_bytes)} of memory, "
            f"and {size_text(granted)} is granted; use a smaller model{int8} or more memory"
        )
    memory = f"the {size_text(granted)} granted"
    return _cache_tokens(settings, token_bytes, room_tokens, granted // 4 // token_bytes, memory)


def _gpu_cache_tokens(settings: Settings, model: ModelDescription, room_bytes: int) -> int:
    token_bytes = cache_bytes_per_token(model, "none", "cuda")
    room_tokens = (room_bytes - _GPU_SPARE_BYTES) // token_bytes
    if room_tokens < _least_cache_tokens(settings):
        raise PacelineError(
            f"this model and its largest step leave {size_text(room_bytes)} of the GPU's memory, "
            "too little for a cache; lower --max-num-batched-tokens, or use a smaller model"
        )
    share_tokens = int(room_tokens * _GPU_CACHE_SHARE)
    return _cache_tokens(settings, token_bytes, room_tokens, share_tokens, "the GPU's memory")


def _least_cache_tokens(settings: Settings) -> int:
    assert settings.max_model_len
    return min(settings.kv_cache_tokens or settings.max_model_len, _LEAST_CACHE_TOKENS)


def _cache_tokens(
    settings: Settings, token_bytes: int, room_tokens: int, share_tokens: int, memory: str
) -> int:
    """What was asked for, or else the cache's share of `memory`, as far as the seats can use it."""
    assert settings.max_num_seqs and settings.max_model_len
    if settings.kv_cache_tokens and settings.kv_cache_tokens > room_tokens:
        raise PacelineError(
            f"--kv-cache-tokens {settings.kv_cache_tokens} needs "
            f"{size_text(settings.kv_cache_tokens * token_bytes)}, more than the model leaves of "
            f"{memory}; give at most {room_tokens}"
        )
    usable_tokens = (
        settings.max_num_seqs * -(-settings.max_model_len // BLOCK_TOKENS) * BLOCK_TOKENS
    )
    default = min(share_tokens, room_tokens, usable_tokens)
    return max((settings.kv_cache_tokens or default) // BLOCK_TOKENS, 1) * BLOCK_TOKENS


def size_text(size_bytes: int) -> str:
    if size_bytes >= 2**30:
        return f"{size_bytes / 2**30:.1f} GiB"
    return f"{size_bytes / 2**20:.0f} MiB"
