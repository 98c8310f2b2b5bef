"""Times made-up steps of every kind, and fits the step cost to them."""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.config import EngineConfig
from paceline.engine.starting_cost import dummy_row, time_step
from paceline.models import Model
from paceline.records import BLOCK_TOKENS, Row, Step
from paceline.runners import Runner, cache_bytes_per_token
from paceline.scheduling import Sample, StepCost, Work
from paceline.telemetry.profile import LIMITS, Profile

CALIBRATION_SECONDS = 20.0
_FEWEST_STEPS, _MOST_STEPS = 80, 600
_HELD_OUT_EVERY = 4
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
    cost = fit(samples)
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
    return Profile(cost, limits, measured_on, {"steps": len(errors), "p50": p50, "p90": p90})


def fit(samples: list[Sample]) -> StepCost:
    """The cost with the least mean relative error, a measure that a few stalls barely move.

    The model is linear once it is known which steps are bound by reading the weights, so each
    plausible boundary is tried in turn. The best fit then says exactly where its own lies.
    """
    seconds = np.array([seconds for _, seconds in samples])

    def fit_with(guess: StepCost) -> StepCost:
        amounts = [_amounts(work, guess) for work, _ in samples]
        terms = _solve(np.array([list(row.values()) for row in amounts]) / seconds[:, None])
        return StepCost(**dict(zip(amounts[0], terms.tolist(), strict=True)))

    def error(cost: StepCost) -> float:
        return sum(abs(cost.seconds(work) / seconds - 1) for work, seconds in samples)

    guesses = (StepCost(prompt_token=1, decode_token=1, weight_read=n) for n in _HIDDEN_TOKENS)
    best = min(map(fit_with, guesses), key=error)
    return min(best, fit_with(best), key=error)


def _amounts(work: Work, guess: StepCost) -> dict[str, float]:
    tokens = guess.prompt_token * work.prompt_tokens + guess.decode_token * work.decode_tokens
    reading = tokens <= guess.weight_read
    return {
        "step": 1,
        "prefill_step": work.prompt_tokens > 0,
        "prompt_token": 0 if reading else work.prompt_tokens,
        "decode_token": 0 if reading else work.decode_tokens,
        "context_token": work.context_tokens,
        "attention_pair": work.attention_pairs,
        "weight_read": reading,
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
        blocks = max(1, min(blocks, _MOST_CACHE_BYTES // block_bytes, 4096))
        # Memory that was never written is all one page of zeros, and would read far too quickly.
        runner.run(Step([dummy_row(model, 0, BLOCK_TOKENS, [0], sample=True)]))
        runner.run(
            Step([dummy_row(model, 0, 1, [0], sample=False)], [(0, at) for at in range(1, blocks)])
        )

    def between(least: int, most: int) -> int:
        return int(math.exp(chance.uniform(math.log(min(least, most)), math.log(most + 1))))

    def row(start: int, count: int, sample: bool) -> Row:
        first = chance.randrange(blocks)
        table = [(first + i) % blocks for i in range((start + count - 1) // BLOCK_TOKENS + 1)]
        return dummy_row(model, start, count, table, sample)

    while True:
        has_streams, has_prompts = chance.choice([(True, False), (True, True), (False, True)])
        context = between(32, longest)
        streams = between(1, config.max_num_seqs) if has_streams else 0
        rows = [row(chance.randint(context // 2, context), 1, True) for _ in range(streams)]
        for _ in range(chance.choice([1, 1, 2]) if has_prompts else 0):
            count = between(2, longest_chunk)
            rows.append(row(chance.choice([0, between(16, longest)]), count, chance.random() < 0.5))
        yield Step([replace(row, sequence_id=at) for at, row in enumerate(rows)])
