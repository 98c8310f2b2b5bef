"""The step cost that an engine starts from. The scheduler refines it with every step.

An estimate runs made-up steps, which write to the cache, so it must come before any request.
"""

import hashlib
import platform
import random
import time
from collections import Counter

from paceline.config import EngineConfig
from paceline.models import Model, ModelDescription
from paceline.models.description import Experts, Layer, MlpAndExperts, SelfAttention, weights_in
from paceline.models.weights.checkpoint import quantized_types
from paceline.records import BLOCK_TOKENS, Draw, Row, Step
from paceline.runners import Runner, bytes_per_weight, cache_bytes_per_token
from paceline.scheduling import StepCost
from paceline.telemetry.profile import read_saved, saved_path

# A chunk must be long enough for multiplying, and not reading the weights, to set its time.
_PROBE_TOKENS = {"cpu": 24, "cuda": 1024}
_PROBE_SECONDS = 0.1
# Attention multiplies floats in short runs, which is slower than the weights' long integer ones.
_ATTENTION_SLOWDOWN = {"int8": 2.5, "none": 1.3}

_chance = random.Random(0)


def starting_cost(model: Model, config: EngineConfig, runner: Runner) -> StepCost:
    """This machine's saved profile for the model, or else an estimate from two kinds of step."""
    saved = read_saved(saved_path(profile_key(model, config, runner)))
    return saved.cost if saved else _estimate(model, config, runner)


def profile_key(model: Model, config: EngineConfig, runner: Runner) -> str:
    """Speed depends on a model's shape and its weights' types, not on its name or their values."""
    how = (config.quantization, config.threads, runner.device, runner.instruction_set)
    text = f"({_shape_text(model.description)}, {platform.node()!r}, {how!r})"
    text += "".join(quantized_types(model.description))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _shape_text(model: ModelDescription) -> str:
    """A part for each kind of layer. Saved profiles are named by it, so it must never change."""
    kinds = Counter(_layer_text(model, layer) for layer in model.layers)
    return " + ".join(f"ModelDescription(layers={n}, {text})" for text, n in kinds.items())


def _layer_text(model: ModelDescription, layer: Layer) -> str:
    attention, block = layer.mixer, layer.feed_forward
    if not isinstance(attention, SelfAttention) or isinstance(block, MlpAndExperts):
        sizes = Counter(weight.shape for weight in weights_in(layer))
        return f"vocab_size={model.vocab_size}, weights={sorted(sizes.items())}"
    mlp = block.experts[0] if isinstance(block, Experts) else block
    terms = {
        "hidden_size": model.hidden_size,
        "intermediate_size": mlp.intermediate_size,
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "vocab_size": model.vocab_size,
        "context_tokens": attention.window or model.context_tokens,
        "norm_eps": layer.mixer_norm.eps,
        "rope_frequencies": attention.rope and attention.rope.frequencies,
        "tied_output": model.tied_output,
        "query_key_value_bias": bool(attention.biases),
        "query_key_norm": bool(attention.query_norm),
    }
    if isinstance(block, Experts):
        terms |= {"experts": len(block.experts), "experts_per_token": block.experts_per_token}
    return ", ".join(f"{name}={value!r}" for name, value in terms.items())


def _estimate(model: Model, config: EngineConfig, runner: Runner) -> StepCost:
    """One token shows how fast the weights are read, and a short chunk how fast they are
    multiplied. The model's shape gives the other terms in proportion."""
    shape, tokens = model.description, _PROBE_TOKENS[runner.device]
    if runner.device == "cuda":  # it has memory only for steps within the budget
        tokens = min(tokens, config.max_num_batched_tokens)
    one_token = Step([dummy_row(model, 0, 1, [0], sample=True)])
    time_step(runner, one_token)  # brings the weights into memory
    read_seconds = _fastest(runner, one_token)
    blocks = [0] * -(-tokens // BLOCK_TOKENS)
    chunk_seconds = _fastest(runner, Step([dummy_row(model, 0, tokens, blocks, sample=False)]))
    output_weights = shape.vocab_size * shape.hidden_size
    layer_weights = shape.active_layer_parameters
    step = read_seconds * output_weights / (layer_weights + output_weights)
    weight_read = read_seconds - step
    if shape.expert_blocks:
        # A further token reads further experts, so none hides behind the first one's reading.
        # The cost is then the straight line through the two steps.
        token_seconds = max(chunk_seconds - weight_read, chunk_seconds / 2) / (tokens - 1)
        step, weight_read = max(step, read_seconds - token_seconds), 0.0
    else:
        token_seconds = chunk_seconds / tokens
    seconds_per_weight = token_seconds / layer_weights
    read_bytes = (layer_weights + output_weights) * bytes_per_weight(shape, config.quantization)
    token_bytes = cache_bytes_per_token(shape, config.quantization, runner.device)
    slowdown = _ATTENTION_SLOWDOWN[config.quantization]
    pair_weights = sum(2 * mixer.heads * mixer.head_dim for mixer in shape.attentions) * slowdown
    return StepCost(
        step=step,
        weight_read=weight_read,
        prompt_token=token_seconds,
        decode_token=seconds_per_weight * (layer_weights + output_weights),
        context_token=read_seconds * token_bytes / read_bytes,
        attention_pair=seconds_per_weight * pair_weights,
    )


def dummy_row(model: Model, start: int, count: int, blocks: list[int], sample: bool) -> Row:
    """Its tokens are random, since equal ones would all go to the same few experts."""
    tokens = [0] * start + _chance.choices(range(model.description.vocab_size), k=count)
    prompt_tokens = start if count == 1 else start + count
    return Row(0, tokens, prompt_tokens, start, count, blocks, Draw() if sample else None)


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
