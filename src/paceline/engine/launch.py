"""Builds an engine for a model, and says what was chosen."""

import os
from dataclasses import replace

from paceline.config import DRAFT_QUANTIZATION, EngineConfig
from paceline.engine.drafting.draft_model import DraftModel
from paceline.engine.engine import Engine
from paceline.engine.sizing import cache_tokens_for, open_fitted, size_check, size_text
from paceline.engine.starting_cost import starting_cost
from paceline.errors import PacelineError
from paceline.models import Model, load_model
from paceline.models.weights.checkpoint import quantized_types
from paceline.runners import (
    EXACT_TYPES,
    INT4_SOURCE_TYPES,
    Runner,
    cache_bytes_per_token,
    open_draft_runner,
    packed_bytes,
)
from paceline.scheduling import StepCost, explain_policy
from paceline.settings import Settings

_TYPICAL_REQUEST_TOKENS = 512


def launch(id_or_folder: str | os.PathLike[str], settings: Settings) -> Engine:
    """Load a model, downloading it if need be, and start its engine."""
    model, draft = load_with_draft(id_or_folder, settings)
    config, runner = open_fitted(model, settings, draft.description if draft else None)
    cost = starting_cost(model, config, runner)
    draft_model = open_draft_model(draft, model, config, runner) if draft else None
    return Engine(model, settings, config, cost, runner, draft_model)


def load_with_draft(
    id_or_folder: str | os.PathLike[str], settings: Settings
) -> tuple[Model, Model | None]:
    if settings.draft_model and not settings.speculation:
        raise PacelineError("--draft-model and --no-speculation exclude each other; give one")
    draft = None
    if settings.draft_model:
        alone = replace(settings, max_model_len=None, kv_cache_tokens=None, quantization=None)
        draft = load_model(settings.draft_model, size_check(alone))
    model = load_model(id_or_folder, size_check(settings, draft.description if draft else None))
    if draft and (model.description.pooling or draft.description.pooling):
        raise PacelineError("--draft-model is for models that generate text, and must be one")
    if draft and not model.tokenizer.has_vocabulary_of(draft.tokenizer):
        raise PacelineError(
            f"--draft-model {draft.name} has another vocabulary than {model.name}; "
            "choose a smaller model of the same family"
        )
    return model, draft


def open_draft_model(
    draft: Model, model: Model, config: EngineConfig, beside: Runner, cost: StepCost | None = None
) -> DraftModel:
    """With no `cost`, it is measured, which takes the threads."""
    runner, shape = open_draft_runner(draft, config, beside), draft.description
    cost = cost or starting_cost(draft, replace(config, quantization=DRAFT_QUANTIZATION), runner)
    vocab_size = min(shape.vocab_size, model.description.vocab_size)
    return DraftModel(runner, cost, config.draft_cache_tokens, shape.context_tokens, vocab_size)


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
    if engine.model.description.pooling:
        return [f"Serving {engine.model.name} on the {place}.", *_pooling_lines(engine)]
    typical = min(_TYPICAL_REQUEST_TOKENS, engine.max_model_len)
    in_cache = cache_tokens // cache_tokens_for(config, engine.cache_layout, typical)
    bound = "the cache is the limit" if in_cache < seats else "seats are the limit"
    drafter = f" and from {engine.settings.draft_model}" if engine.settings.draft_model else ""
    drafts = f"Drafts come from each request's own text{drafter}. They never change an answer."
    return [
        f"Serving {engine.model.name} on the {place}.",
        *_widening(engine),
        f"The batch has {_count(seats, 'seat')} and the cache holds {cache_tokens:,} tokens "
        f"({size_text(cache_tokens * token_bytes)}{taken}).",
        f"Requests of {typical} tokens that fit at once: {min(in_cache, seats)} ({bound}).",
        f"A prompt and its answer may have {engine.max_model_len:,} tokens, and "
        f"{_count(config.max_concurrent_requests, 'request')} may be running or queued.",
        *([drafts] if config.speculation else []),
        *explain_policy(config, engine.cost),
    ]


def _pooling_lines(engine: Engine) -> list[str]:
    texts, tokens = engine.texts, f"{engine.max_model_len:,} tokens"
    if engine.model.task == "rerank":
        return [f"It reranks. A query and a document together may have {tokens}."]
    prompts = ", ".join(name for name, text in texts.prompts.items() if text)
    return [
        f"It embeds texts of up to {tokens}, as vectors of {texts.dimensions:,} values.",
        *([f"Its prompts are named {prompts}."] if prompts else []),
    ]


def _weights_text(engine: Engine) -> str:
    quantization, description = engine.config.quantization, engine.model.description
    if quantization == "none":
        return "float32 arithmetic"
    stored = quantized_types(description)
    if quantization == "int4":
        coarse = ", ".join(dtype for dtype in stored if dtype not in INT4_SOURCE_TYPES)
        return (
            f"int4 weights, except that {coarse} is not rounded again" if coarse else "int4 weights"
        )
    exact = [dtype for dtype in stored if dtype in EXACT_TYPES]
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
