"""Divides one bound on memory among several models."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline.config import EngineConfig
from paceline.engine.sizing import (
    PROGRAM_BYTES,
    cache_tokens_for,
    fit,
    loaded_bytes,
    memory_bound_bytes,
    resolved_for,
    size_text,
)
from paceline.errors import PacelineError
from paceline.models import ModelDescription
from paceline.records import BLOCK_TOKENS
from paceline.runners import cache_bytes_per_token, cache_layout, packing_bytes
from paceline.settings import Settings

LEAST_CONTEXT_TOKENS = 4096
"""Caches shrink so that all models fit at once, but not to less than one request of this length."""

_VOCABULARY_ENTRY_BYTES = 1100  # in a tokenizer's tables and a grammar's
_TEMPLATE_BYTES = 24 * 2**20  # the process that renders a chat template
_USUAL_TOKENIZER_BYTES = 76 * 2**20  # of both, what `PROGRAM_BYTES` includes
_FLOAT_BYTES = 4
_ACTIVATIONS = 16  # that a step keeps for each token, in vectors of the hidden size


class Wanted(NamedTuple):
    name: str
    settings: Settings
    model: ModelDescription
    draft: ModelDescription | None


class Budget(NamedTuple):
    bound_bytes: int  # on the whole process
    models_bytes: int  # of that, for the models that are loaded
    configs: list[EngineConfig]
    sizes: list[int]  # of each model while it is loaded, if its cache is full

    @property
    def all_fit(self) -> bool:
        return sum(self.sizes) <= self.models_bytes


def divide(wanted: Sequence[Wanted]) -> Budget:
    """If all can be loaded at once, their caches share the quarter that one model's would have.
    Otherwise each is sized as if it were alone."""
    bound = memory_bound_bytes(wanted[0].settings)
    tokenizers = max(0, sum(map(_tokenizer_bytes, wanted)) - _USUAL_TOKENIZER_BYTES)
    available = bound - PROGRAM_BYTES - tokenizers

    def budget(configs: list[EngineConfig]) -> Budget:
        return Budget(bound, available, configs, list(map(_size, wanted, configs)))

    alone = budget([_alone(each, bound, tokenizers) for each in wanted])
    least = budget([_with_cache(*pair, 0) for pair in zip(wanted, alone.configs, strict=True)])
    if not least.all_fit:
        return alone
    caches = sum(map(_cache_bytes, wanted, least.configs))
    spare = max(0, min(available - sum(least.sizes), bound // 4 - caches))
    growing = sum(a != b for a, b in zip(alone.configs, least.configs, strict=True))
    share = spare // max(growing, 1)
    return budget([_with_cache(*pair, share) for pair in zip(wanted, alone.configs, strict=True)])


def _alone(wanted: Wanted, bound: int, tokenizers: int) -> EngineConfig:
    left = bound - tokenizers - _working_bytes(wanted)
    try:
        return fit(wanted.settings, wanted.model, wanted.draft, left)
    except PacelineError as error:
        part = f" (of {size_text(bound)} in all, it can have {size_text(max(left, 0))})"
        raise PacelineError(f"{wanted.name}: {error}{part * ('granted' in str(error))}") from None


def _with_cache(wanted: Wanted, alone: EngineConfig, more_bytes: int) -> EngineConfig:
    """The least cache and `more_bytes`, up to what it would have alone. A given size stays."""
    settings, model = wanted.settings, wanted.model
    token_bytes = cache_bytes_per_token(model, alone.quantization)
    if settings.kv_cache_tokens or not token_bytes:
        return alone
    context = min(settings.max_model_len or LEAST_CONTEXT_TOKENS, alone.max_model_len)
    tokens = cache_tokens_for(alone, cache_layout(model, alone.quantization), context)
    tokens += more_bytes // token_bytes // BLOCK_TOKENS * BLOCK_TOKENS
    smaller = replace(settings, kv_cache_tokens=min(tokens, alone.kv_cache_tokens))
    config = fit(smaller, model, wanted.draft)
    return replace(config, draft_cache_tokens=min(alone.draft_cache_tokens, config.kv_cache_tokens))


def _size(wanted: Wanted, config: EngineConfig) -> int:
    running = loaded_bytes(config, wanted.model, wanted.draft) + _working_bytes(wanted)
    return max(running, packing_bytes(wanted.model, config.quantization))


def _tokenizer_bytes(wanted: Wanted) -> int:
    """These stay while the weights are swapped out, since requests are checked as they come."""
    entries = wanted.model.vocab_size + (wanted.draft.vocab_size if wanted.draft else 0)
    return _VOCABULARY_ENTRY_BYTES * entries + _TEMPLATE_BYTES * (wanted.model.task == "generate")


def _cache_bytes(wanted: Wanted, config: EngineConfig) -> int:
    return config.kv_cache_tokens * cache_bytes_per_token(wanted.model, config.quantization)


def _working_bytes(wanted: Wanted) -> int:
    """For the activations and the logits of its largest step."""
    config, model = resolved_for(wanted.model, wanted.settings), wanted.model
    whole_text = (config.max_model_len or model.context_tokens) if model.encoder else 0
    logits = config.max_num_seqs * model.vocab_size if model.task == "generate" else 0
    activations = max(config.max_num_batched_tokens, whole_text) * _ACTIVATIONS * model.hidden_size
    return _FLOAT_BYTES * (activations + logits)
