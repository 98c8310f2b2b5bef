"""Fills in the settings that depend on the model and on what this process has been granted."""

from dataclasses import replace
from typing import Any, Literal, get_args

from paceline.config import DRAFT_QUANTIZATION, EngineConfig, Quantization, SchedulerConfig
from paceline.errors import PacelineError
from paceline.machine import granted_cpus, granted_memory_bytes
from paceline.models import Model, ModelDescription
from paceline.models.sources.hub import Check
from paceline.models.weights.checkpoint import quantized_types
from paceline.records import BLOCK_TOKENS, CacheLayout
from paceline.runners import (
    Runner,
    cache_bytes_per_token,
    cache_layout,
    choose_device,
    open_cpu_runner,
    open_gpu_runner,
    packed_bytes,
    packing_bytes,
)
from paceline.runners.gpu.support import gpu_context_tokens
from paceline.scheduling.memory import CacheManager
from paceline.settings import Settings

PROGRAM_BYTES = 200 * 2**20  # Python, the tokenizer and a step's working space
_LEAST_CACHE_TOKENS = 256  # a default below this would start, and then refuse ordinary prompts
_POOLING_STEP_TOKENS = 1024
_DRAFTED_SEQUENCES = 8
_GPU_SPARE_BYTES = 256 * 2**20  # for what cuBLAS and the driver load only when a step needs it
_GPU_CACHE_SHARE = 0.9  # of the rest, since steps of other sizes leave gaps in PyTorch's memory


def open_fitted(
    model: Model, settings: Settings, draft: ModelDescription | None = None
) -> tuple[EngineConfig, Runner]:
    """Load the model onto its device, and fill in every choice that was left open."""
    if choose_device(settings, model.description) == "cpu":
        fitted = fit(settings, model.description, draft)
        return fitted, open_cpu_runner(model, fitted)
    # What a GPU has left for the cache is known only once it has loaded and run the model.
    # There a row's bits depend on its batch, so drafts would change answers.
    config = replace(settings, device="cuda", speculation=False).resolved()
    context = _context(config, gpu_context_tokens(model.description))
    runner = open_gpu_runner(model, config)
    try:
        cache_tokens = _gpu_cache_tokens(config, context, model.description, runner.free_bytes())
        runner.allocate(cache_tokens)
    except BaseException:
        runner.close()
        raise
    context = min(context, cache_tokens)
    return _fitted(config, context, cache_tokens, "cuda", "none", settings.threads), runner


def size_check(settings: Settings, draft: ModelDescription | None = None) -> Check:
    """For `load_model`: refuses what `open_fitted` would, as far as the config alone tells."""

    def check(model: ModelDescription) -> None:
        if choose_device(settings, model, quiet=True) == "cpu":
            fit(settings, model, draft)
        else:
            from paceline.runners.gpu.runner import check_weights_fit  # imports PyTorch

            check_weights_fit(model)

    return check


def fit(
    settings: Settings,
    model: ModelDescription,
    draft: ModelDescription | None = None,
    granted: int | None = None,
) -> EngineConfig:
    """Resolve `settings` for the CPU, with threads, a cache and a context, or say why none fit.

    `granted` is in bytes, for a model that cannot have all the memory.
    """
    granted = memory_bound_bytes(settings) if granted is None else granted
    config, quantization = resolved_for(model, settings), settings.quantization or "int8"
    if model.pooling and quantization == "int4":  # which is fitted to what a model writes
        quantization = "int8"
    context, layout = _context(config, model.context_tokens), cache_layout(model, quantization)
    draft_tokens = _draft_cache_tokens(config, context, draft, granted) if draft else 0
    draft_bytes = _model_bytes(draft, DRAFT_QUANTIZATION, draft_tokens) if draft else 0
    cache_tokens = _cpu_cache_tokens(config, context, model, quantization, draft_bytes, granted)
    memory = CacheManager(layout, cache_tokens // BLOCK_TOKENS, config.max_num_batched_tokens)
    if (longest := memory.longest_sequence()) == 0:
        raise PacelineError(
            f"--kv-cache-tokens {cache_tokens} cannot hold one request of this model; "
            f"give at least {cache_tokens_for(config, layout, BLOCK_TOKENS)}"
        )
    context = min(context, longest or context)
    fitted = _fitted(config, context, cache_tokens, "cpu", quantization, settings.threads)
    return replace(fitted, draft_cache_tokens=draft_tokens)


def resolved_for(model: ModelDescription, settings: Settings) -> SchedulerConfig:
    """A model that writes nothing has no use for drafts, and no streams that need short steps."""
    config = settings.resolved()
    if not model.pooling:
        return config
    step_tokens = settings.max_num_batched_tokens or _POOLING_STEP_TOKENS
    return replace(config, speculation=False, max_num_batched_tokens=step_tokens)


def memory_bound_bytes(settings: Settings) -> int:
    granted = granted_memory_bytes()
    return min(settings.max_memory or granted, granted)


def loaded_bytes(
    config: EngineConfig, model: ModelDescription, draft: ModelDescription | None = None
) -> int:
    """What the weights and the caches take, once those are full."""
    if config.device == "cuda":
        cache_bytes = config.kv_cache_tokens * cache_bytes_per_token(model, "none", "cuda")
        return 2 * model.parameters + cache_bytes
    draft_bytes = _model_bytes(draft, DRAFT_QUANTIZATION, config.draft_cache_tokens) if draft else 0
    return _model_bytes(model, config.quantization, config.kv_cache_tokens) + draft_bytes


def cache_tokens_for(config: SchedulerConfig, layout: CacheLayout, tokens: int) -> int:
    """How much of `--kv-cache-tokens` one sequence of this length needs. With full attention alone
    that is its length, and other kinds of memory count by their size."""
    memory = CacheManager(layout, None, config.max_num_batched_tokens)
    return BLOCK_TOKENS * memory.most_blocks(tokens)


def _context(config: SchedulerConfig, most_tokens: int) -> int:
    context = config.max_model_len or most_tokens
    if context > most_tokens:
        raise PacelineError(
            f"--max-model-len {context} is more than the {most_tokens} tokens that this "
            "model can attend to; lower it, or leave it out"
        )
    return context


def _fitted(
    config: SchedulerConfig,
    context: int,
    cache_tokens: int,
    device: Literal["cpu", "cuda"],
    quantization: Quantization,
    threads: int | None,
) -> EngineConfig:
    sizes: dict[str, Any] = {"kv_cache_tokens": cache_tokens, "max_model_len": context}
    threads = threads or granted_cpus()
    return EngineConfig(
        **vars(config) | sizes, device=device, quantization=quantization, threads=threads
    )


def _cpu_cache_tokens(
    config: SchedulerConfig,
    context: int,
    model: ModelDescription,
    quantization: Quantization,
    draft_bytes: int,
    granted: int,
) -> int:
    layout = cache_layout(model, quantization)
    token_bytes = cache_bytes_per_token(model, quantization)

    def least_bytes(quantization: Quantization) -> int:
        """Packing is over before there is a cache or a draft model."""
        running = draft_bytes + _model_bytes(model, quantization, least_tokens)
        return PROGRAM_BYTES + max(running, packing_bytes(model, quantization))

    least_tokens = cache_tokens_for(config, layout, _least_cache_tokens(config, context))
    if least_bytes(quantization) > granted:
        needed = {choice: least_bytes(choice) for choice in get_args(Quantization)}
        raise PacelineError(_too_large(model, needed, granted))
    if layout.is_empty:
        return 0
    free_bytes = granted - PROGRAM_BYTES - draft_bytes - packed_bytes(model, quantization)
    free_tokens = free_bytes // token_bytes
    _check_given_cache(config, token_bytes, free_tokens, f"the {size_text(granted)} granted")
    share_tokens = min(free_tokens, max(least_tokens, granted // 4 // token_bytes))
    return _cache_tokens(config, cache_tokens_for(config, layout, context), share_tokens)


def _too_large(model: ModelDescription, needed: dict[str, int], granted: int) -> str:
    default = "as stored" if quantized_types(model) else "in int8"
    sizes = [f"{size_text(needed['int8'])} of memory {default}"]
    if model.pooling:
        needed = needed | {"int4": needed["int8"]}
    if needed["int4"] < needed["int8"]:  # a file that has few bits already gains nothing
        sizes.append(f"{size_text(needed['int4'])} in int4")
    fitting = [choice for choice in ("int8", "int4") if needed[choice] <= granted]
    advice = f", --quantization {fitting[0]}" if fitting else ""
    return (
        f"this model needs about {', '.join(sizes)} and {size_text(needed['none'])} unquantized, "
        f"and {size_text(granted)} is granted; use a smaller model{advice} or more memory"
    )


def _draft_cache_tokens(
    config: SchedulerConfig, context: int, draft: ModelDescription, granted: int
) -> int:
    """Drafts pay only while few streams run, so it needs far less than the large model does."""
    layout = cache_layout(draft, DRAFT_QUANTIZATION)
    usable = _DRAFTED_SEQUENCES * cache_tokens_for(
        config, layout, min(context, draft.context_tokens)
    )
    share = granted // 16 // cache_bytes_per_token(draft, DRAFT_QUANTIZATION)
    return max(min(usable, share) // BLOCK_TOKENS, 2 * layout.state_blocks + 1) * BLOCK_TOKENS


def _model_bytes(model: ModelDescription, quantization: Quantization, cache_tokens: int) -> int:
    cache_bytes = cache_tokens * cache_bytes_per_token(model, quantization)
    return packed_bytes(model, quantization) + cache_bytes


def _gpu_cache_tokens(
    config: SchedulerConfig, context: int, model: ModelDescription, free_bytes: int
) -> int:
    token_bytes = cache_bytes_per_token(model, "none", "cuda")
    free_tokens = (free_bytes - _GPU_SPARE_BYTES) // token_bytes
    if free_tokens < _least_cache_tokens(config, context):
        raise PacelineError(
            f"this model and its largest step leave {size_text(free_bytes)} of the GPU's memory, "
            "too little for a cache; lower --max-num-batched-tokens, or use a smaller model"
        )
    _check_given_cache(config, token_bytes, free_tokens, "the GPU's memory")
    return _cache_tokens(config, context, int(free_tokens * _GPU_CACHE_SHARE))


def _least_cache_tokens(config: SchedulerConfig, context: int) -> int:
    return min(config.kv_cache_tokens or context, _LEAST_CACHE_TOKENS)


def _check_given_cache(
    config: SchedulerConfig, token_bytes: int, free_tokens: int, memory: str
) -> None:
    if config.kv_cache_tokens and config.kv_cache_tokens > free_tokens:
        raise PacelineError(
            f"--kv-cache-tokens {config.kv_cache_tokens} needs "
            f"{size_text(config.kv_cache_tokens * token_bytes)}, more than the model leaves of "
            f"{memory}; give at most {free_tokens}"
        )


def _cache_tokens(config: SchedulerConfig, seat_tokens: int, share_tokens: int) -> int:
    """What was asked for, or else the cache's share of memory, as far as the seats can use it."""
    usable_tokens = config.max_num_seqs * -(-seat_tokens // BLOCK_TOKENS) * BLOCK_TOKENS
    tokens = config.kv_cache_tokens or min(share_tokens, usable_tokens)
    return max(tokens // BLOCK_TOKENS, 1) * BLOCK_TOKENS


def size_text(size_bytes: int) -> str:
    if size_bytes >= 2**30:
        return f"{size_bytes / 2**30:.1f} GiB"
    return f"{size_bytes / 2**20:.0f} MiB"
