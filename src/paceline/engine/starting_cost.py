"""The step cost that an engine starts from. The scheduler refines it with every step.

An estimate runs made-up steps, which write to the cache, so it must come before any request.
"""

import hashlib
import platform
import time

from paceline.config import EngineConfig
from paceline.models import Model
from paceline.records import BLOCK_TOKENS, Draw, Row, Step
from paceline.runners import Runner, cache_bytes_per_token
from paceline.scheduling import StepCost
from paceline.telemetry.profile import read_saved, saved_path

# A chunk must be long enough for multiplying, and not reading the weights, to set its time.
_PROBE_TOKENS = {"cpu": 24, "cuda": 1024}
_PROBE_SECONDS = 0.1
# Attention multiplies floats in short runs, which is slower than the weights' long integer ones.
_ATTENTION_SLOWDOWN = {"int8": 2.5, "none": 1.3}


def starting_cost(model: Model, config: EngineConfig, runner: Runner) -> StepCost:
    """This machine's saved profile for the model, or else an estimate from two kinds of step."""
    saved = read_saved(saved_path(profile_key(model, config, runner)))
    return saved.cost if saved else _estimate(model, config, runner)


def profile_key(model: Model, config: EngineConfig, runner: Runner) -> str:
    """Speed depends on a model's shape, not on its name or its weights."""
    how = (config.quantization, config.threads, runner.device, runner.instruction_set)
    return hashlib.sha256(repr((model.description, platform.node(), how)).encode()).hexdigest()[:16]


def _estimate(model: Model, config: EngineConfig, runner: Runner) -> StepCost:
    """One token shows how fast the weights are read, and a short chunk how fast they are
    multiplied. The model's shape gives the other terms in proportion."""
    shape, tokens = model.description, _PROBE_TOKENS[runner.device]
    if runner.device == "cuda":  # it has memory only for steps within the budget
        tokens = min(tokens, config.max_num_batched_tokens)
    time_step(runner, Step([dummy_row(0, 1, [0], sample=True)]))  # brings the weights into memory
    read_seconds = _fastest(runner, Step([dummy_row(0, 1, [0], sample=True)]))
    blocks = [0] * -(-tokens // BLOCK_TOKENS)
    chunk_seconds = _fastest(runner, Step([dummy_row(0, tokens, blocks, sample=False)]))
    output_weights = shape.vocab_size * shape.hidden_size
    layer_weights = shape.parameters - output_weights * (1 if shape.tied_output else 2)
    step = read_seconds * output_weights / (layer_weights + output_weights)
    seconds_per_weight = chunk_seconds / tokens / layer_weights
    read_bytes = (layer_weights + output_weights) * (1 if config.quantization == "int8" else 2)
    token_bytes = cache_bytes_per_token(shape, config.quantization, runner.device)
    slowdown = _ATTENTION_SLOWDOWN[config.quantization]
    pair_weights = 2 * shape.layers * shape.heads * shape.head_dim * slowdown
    return StepCost(
        step=step,
        weight_read=read_seconds - step,
        prompt_token=seconds_per_weight * layer_weights,
        decode_token=seconds_per_weight * (layer_weights + output_weights),
        context_token=read_seconds * token_bytes / read_bytes,
        attention_pair=seconds_per_weight * pair_weights,
    )


def dummy_row(start: int, count: int, blocks: list[int], sample: bool) -> Row:
    prompt_tokens = start if count == 1 else start + count
    return Row(
        0, [0] * (start + count), prompt_tokens, start, count, blocks, Draw() if sample else None
    )


def _fastest(runner: Runner, step: Step) -> float:
    """The best of up to five tries: a busy machine only ever adds time."""
    tries = [time_step(runner, step)]
    while len(tries) < 5 and sum(tries) < _PROBE_SECONDS:
        tries.append(time_step(runner, step))
    return min(tries)


def time_step(runner: Runner, step: Step) -> float:
    began = time.perf_counter()
    runner.run(step)
    return time.perf_counter() - began
