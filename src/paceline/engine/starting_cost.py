"""The step cost that an engine starts from. The scheduler refines it with every step."""

import hashlib
import platform
from collections import Counter
from dataclasses import replace

from paceline.config import EngineConfig
from paceline.engine.dummy_steps import DummySteps, RowSize, time_step
from paceline.models import Model, ModelDescription
from paceline.models.description import (
    Experts,
    Layer,
    MlpAndExperts,
    SelfAttention,
    parameters_in,
    weights_in,
)
from paceline.models.weights.checkpoint import quantized_types
from paceline.records import BLOCK_TOKENS, Step
from paceline.runners import Runner, bytes_per_weight, cache_bytes_per_token
from paceline.scheduling import Sparsity, StepCost
from paceline.telemetry.profile import read_saved, saved_path

# A chunk must be long enough for multiplying, and not reading the weights, to set its time.
_PROBE_TOKENS = {"cpu": 24, "cuda": 1024}
_PROBE_SECONDS = 0.1
# Attention multiplies floats in short runs, which is slower than the weights' long integer ones.
_ATTENTION_SLOWDOWN = {"int8": 2.5, "int4": 2.3, "none": 1.3}

_TOKENS_PER_EXPERT = 8  # in the chunk, for the same reason as its length
_DRAFT_SHARE = 0.4
_POOLING_SECONDS = 2e-4  # to plan and report a step. Beside an output layer that is not noticed


def starting_cost(model: Model, config: EngineConfig, runner: Runner) -> StepCost:
    """This machine's saved profile for the model, or else an estimate from two kinds of step."""
    saved = read_saved(saved_path(profile_key(model, config, runner)))
    cost = saved.cost if saved else _estimate(model, config, runner)
    # A few steps cannot tell this term from noise, so it is left to the scheduler to learn.
    return replace(cost, draft_token=cost.draft_token or _DRAFT_SHARE * cost.decode_token)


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


def sparsity_of(model: ModelDescription) -> Sparsity | None:
    windows = [each for each in model.attentions if each.window]
    experts = model.expert_blocks
    if not (windows or experts):
        return None
    routed = sum(parameters_in(block.experts) for block in experts)
    return Sparsity(
        window=max((each.window or 0 for each in windows), default=0),
        window_share=_pair_weights(windows) / (_pair_weights(model.attentions) or 1),
        expert_share=routed / parameters_in(model.layers),
        expert_chance=experts[0].experts_per_token / len(experts[0].experts) if experts else 0,
    )


def _pair_weights(attentions: list[SelfAttention]) -> int:
    """The multiply-adds for one token to attend to another."""
    return sum(2 * each.heads * each.head_dim for each in attentions)


def _estimate(model: Model, config: EngineConfig, runner: Runner) -> StepCost:
    """One token shows how fast the weights are read, and a short chunk how fast they are
    multiplied. The model's shape gives the other terms in proportion."""
    shape, layout, sparsity = model.description, runner.layout, sparsity_of(model.description)
    tokens = _PROBE_TOKENS[runner.device]
    if runner.device == "cuda":  # it has memory only for steps within the budget
        tokens = min(tokens, config.max_num_batched_tokens)
    elif sparsity and sparsity.expert_chance:
        tokens = max(tokens, min(round(_TOKENS_PER_EXPERT / sparsity.expert_chance), 128))
    tokens = min(tokens, shape.context_tokens)
    steps = DummySteps(shape.vocab_size, layout, blocks=layout.state_blocks + 1)
    one_token = steps.step([RowSize(0, 1, sample=True)])
    time_step(runner, one_token)  # brings the weights into memory
    one_token_seconds = _fastest(runner, one_token)
    token_seconds = _fastest(runner, steps.step([RowSize(0, tokens, sample=False)])) / tokens

    output_weights = parameters_in(shape.pooling or shape.output)
    layer_weights = shape.active_layer_parameters
    weight_bytes = bytes_per_weight(shape, config.quantization)
    token_bytes = cache_bytes_per_token(shape, config.quantization, runner.device)
    state_bytes = 2 * layout.state_blocks * BLOCK_TOKENS * token_bytes  # read, and then written
    byte_seconds = one_token_seconds / (
        (layer_weights + output_weights) * weight_bytes + state_bytes
    )
    # A prompt's tokens skip the layers that only reuse another's keys and values.
    skipped = sum(each.kv_layer is not None for each in shape.attentions) / len(shape.layers)
    weight_seconds = token_seconds / (layer_weights * (1 - skipped))
    slowdown = _ATTENTION_SLOWDOWN[config.quantization]
    share_read = sparsity.weights_read(1) if sparsity else 1
    if shape.encoder:  # each of a pair of tokens attends to the other
        slowdown *= 2
    return StepCost(
        step=byte_seconds * output_weights * weight_bytes
        + (_POOLING_SECONDS if shape.pooling else 0),
        weight_read=byte_seconds * layer_weights * weight_bytes / share_read,
        prompt_token=token_seconds,
        decode_token=weight_seconds * (layer_weights + output_weights),
        context_token=byte_seconds * token_bytes * (layout.full_attention + layout.window_blocks),
        attention_pair=weight_seconds * _pair_weights(shape.attentions) * slowdown,
        state=byte_seconds * state_bytes,
        sparsity=sparsity,
    )


def _fastest(runner: Runner, step: Step) -> float:
    """The best of up to five tries: a busy machine only ever adds time."""
    tries = [time_step(runner, step)]
    while len(tries) < 5 and sum(tries) < _PROBE_SECONDS:
        tries.append(time_step(runner, step))
    return min(tries)
