"""Times made-up steps of every kind, and fits the step cost to them."""

import math
import random
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.config import EngineConfig
from paceline.engine.dummy_steps import DummySteps, RowSize, time_step
from paceline.engine.starting_cost import sparsity_of
from paceline.models import Model
from paceline.records import BLOCK_TOKENS, Step
from paceline.runners import Runner, cache_bytes_per_token
from paceline.scheduling import Sample, Sparsity, StepCost, Work
from paceline.telemetry.profile import LIMITS, Profile

CALIBRATION_SECONDS = 20.0
_FEWEST_STEPS, _MOST_STEPS = 80, 600
_HELD_OUT_EVERY = 4
_DRAFTING_SHARE = 0.4  # of the steps that have only streams
_MOST_CACHE_BYTES = 512 * 2**20  # well beyond any CPU's caches

_LONGEST_CHUNK = {"cpu": 256, "cuda": 1024}
_HIDDEN_TOKENS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384)


def calibrate(
    model: Model,
    config: EngineConfig,
    runner: Runner,
    progress: Callable[[float], None] = lambda share_done: None,
    seconds: float = CALIBRATION_SECONDS,
) -> Profile:
    """Time steps of every kind, fit the cost to most of them, and test it on the rest."""
    model.require("generate")
    samples: list[Sample] = []
    began = time.perf_counter()
    for step in _varied_steps(model, config, runner):
        if runner.device == "cuda":
            runner.run(step)  # as when serving, the runner has then met these sequences and sizes
        samples.append((Work.of(step.rows), time_step(runner, step)))
        by_time = min((time.perf_counter() - began) / seconds, len(samples) / _FEWEST_STEPS)
        progress(done := min(1.0, max(by_time, len(samples) / _MOST_STEPS)))
        if done == 1:
            break
    held_out = samples[::_HELD_OUT_EVERY]
    del samples[::_HELD_OUT_EVERY]
    cost = fit(samples, sparsity_of(model.description), runner.layout.state_blocks > 0)
    errors = [abs(cost.seconds(work) / seconds - 1) for work, seconds in held_out]
    measured_on: dict[str, Any] = {
        "model": model.name,
        "device": runner.device,
        "instruction_set": runner.instruction_set,
        "threads": config.threads,
        "quantization": config.quantization,
        "steps": len(samples),
    }
    p50, p90 = np.percentile(errors, [50, 90]).round(4).tolist()
    limits = {name: getattr(config, name) for name in LIMITS}
    error = {"steps": len(errors), "p50": p50, "p90": p90}
    return Profile(cost, limits, measured_on, error, cache_layout=runner.layout)


def fit(samples: list[Sample], sparsity: Sparsity | None, recurrent: bool) -> StepCost:
    """The cost with the least mean relative error, a measure that a few stalls barely move.

    The model is linear once it is known which steps are bound by reading the weights, so each
    plausible boundary is tried in turn. The best fit then says exactly where its own lies.
    """
    seconds = np.array([seconds for _, seconds in samples])

    def fit_with(guess: StepCost) -> StepCost:
        amounts = [_amounts(work, guess, recurrent) for work, _ in samples]
        terms = _solve(np.array([list(row.values()) for row in amounts]) / seconds[:, None])
        return StepCost(**dict(zip(amounts[0], terms.tolist(), strict=True)), sparsity=sparsity)

    def error(cost: StepCost) -> float:
        return sum(abs(cost.seconds(work) / seconds - 1) for work, seconds in samples)

    guesses = (
        StepCost(prompt_token=1, decode_token=1, weight_read=n, sparsity=sparsity)
        for n in _HIDDEN_TOKENS
    )
    best = min(map(fit_with, guesses), key=error)
    return min(best, fit_with(best), key=error)


def _amounts(work: Work, guess: StepCost, recurrent: bool) -> dict[str, float]:
    tokens = guess.prompt_token * work.prompt_tokens + guess.decode_token * work.decode_tokens
    context, pairs, weights = guess.amounts_read(work)
    reading = tokens <= guess.weight_read * weights + guess.draft_token * work.draft_tokens
    return {
        "step": 1,
        "prefill_step": work.prompt_tokens > 0,
        "prompt_token": 0 if reading else work.prompt_tokens,
        "decode_token": 0 if reading else work.decode_tokens,
        "context_token": context,
        "attention_pair": pairs,
        "weight_read": reading * weights,
        "state": recurrent * (work.rows + work.draft_tokens),
        "draft_token": reading * work.draft_tokens,
    }


def _solve(amounts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Terms, none negative, that bring `amounts @ terms` closest to 1 in absolute error."""
    scale = np.maximum(amounts.max(axis=0), 1e-12)
    amounts, free = amounts / scale, np.ones(len(scale), dtype=bool)
    while True:
        terms, weights = np.zeros(len(scale)), np.ones(len(amounts))
        for _ in range(15):  # least squares, reweighted until it minimises absolute error
            terms[free] = np.linalg.lstsq(amounts[:, free] * weights[:, None], weights)[0]
            weights = np.maximum(np.abs(amounts @ terms - 1), 0.01) ** -0.5
        if terms.min() >= 0:
            return np.asarray(terms / scale)
        free[terms.argmin()] = False


def _varied_steps(model: Model, config: EngineConfig, runner: Runner) -> Iterator[Step]:
    """Streams alone, prompts alone and both together, small ones as often as large ones."""
    chance = random.Random(0)
    blocks = config.kv_cache_tokens // BLOCK_TOKENS
    longest = min(config.max_model_len, 2048)
    longest_chunk = min(config.max_num_batched_tokens, _LONGEST_CHUNK[runner.device])
    if runner.device == "cpu":
        block_bytes = BLOCK_TOKENS * cache_bytes_per_token(model.description, config.quantization)
        enough = min(_MOST_CACHE_BYTES // block_bytes, 4096)
        blocks = min(blocks, max(1, enough, 16 * runner.layout.state_blocks))
    steps = DummySteps(model.description.vocab_size, runner.layout, blocks)
    if runner.device == "cpu":
        _touch(runner, steps)

    def between(least: int, most: int) -> int:
        return int(math.exp(chance.uniform(math.log(min(least, most)), math.log(most + 1))))

    while True:
        has_streams, has_prompts = chance.choice([(True, False), (True, True), (False, True)])
        most_rows, rows = steps.states or sys.maxsize, []
        for _ in range(chance.choice([1, 1, 2]) if has_prompts else 0):
            start, count = chance.choice([0, between(16, longest)]), between(2, longest_chunk)
            rows.append(RowSize(start, count, chance.random() < 0.5))
        context, drafts = between(32, longest), 0
        streams = between(1, min(config.max_num_seqs, most_rows)) if has_streams else 0
        if config.speculation and not has_prompts and chance.random() < _DRAFTING_SHARE:
            streams, drafts = 1, min(between(1, 6), most_rows - 1)
        rows += [
            RowSize(chance.randint(context // 2, context), 1, True, drafts) for _ in range(streams)
        ]
        yield steps.step(rows[:most_rows])


def _touch(runner: Runner, steps: DummySteps) -> None:
    """Memory that was never written is all one page of zeros, and would read far too quickly."""
    filling = steps.step([RowSize(0, BLOCK_TOKENS, sample=True)] * max(1, steps.states))
    runner.run(filling)
    row = filling.rows[0]
    source = (row.window.blocks if row.window else row.blocks or [0])[0]
    runner.run(replace(filling, copies=[(source, at) for at in range(steps.kv_blocks)]))
