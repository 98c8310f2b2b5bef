"""The native sampler draws from the distribution that transformers' processors describe."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from paceline import _native
from paceline.records import Draw, Row

LOGITS = np.random.default_rng(0).normal(scale=3, size=700).astype(np.float32)


def read(draw, logits=LOGITS, tokens=(0,), prompt_tokens=1, **row):
    return _native.sample(logits, Row(0, [*tokens], prompt_tokens, 0, len(tokens), [], draw, **row))


@pytest.mark.parametrize(
    "draw",
    [
        Draw(temperature=1.0),
        Draw(temperature=2.0, top_k=7),
        Draw(temperature=1.5, top_p=0.5),
        Draw(temperature=1.5, min_p=0.2),
        Draw(temperature=3.0, top_k=30, top_p=0.6, min_p=0.3),
        Draw(temperature=2.0, top_p=1e-9),
    ],
)
def test_draws_follow_the_filtered_distribution(draw):
    scores = torch.tensor(LOGITS)[None] / draw.temperature
    for warper in (
        transformers.TopKLogitsWarper(draw.top_k or len(LOGITS)),
        transformers.TopPLogitsWarper(draw.top_p),
        transformers.MinPLogitsWarper(draw.min_p),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy() * 4000
    tokens = [read(replace(draw, seed=seed)).token for seed in range(4000)]
    counts = np.bincount(tokens, minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected) + 3).all()


def test_seed_choice_and_position_each_change_the_draw():
    flat, hot = np.zeros(50_000, np.float32), Draw(temperature=1.0)
    picks = [read(draw, flat).token for draw in (hot, replace(hot, seed=1), replace(hot, choice=1))]
    assert len({*picks, read(hot, flat, tokens=(0, 0)).token}) == 4
    assert read(hot, flat).token == picks[0]


@pytest.mark.parametrize("temperature", [0.0, 1e-40, 1e-4])
def test_a_cold_draw_is_greedy(temperature):
    assert read(Draw(temperature=temperature)).token == LOGITS.argmax()


@pytest.mark.parametrize(
    ("draw", "token"),
    [
        (Draw(), 0),
        (Draw(repetition_penalty=2.0), 3),  # the prompt counts
        (Draw(logit_bias={0: -9}, presence_penalty=0.4), 1),
        (Draw(logit_bias={0: -9}, presence_penalty=1.1), 3),
        (Draw(logit_bias={0: -9}, frequency_penalty=0.6), 2),  # 1 came twice, 2 once
        (Draw(logit_bias={0: -9}, frequency_penalty=0.3, frequency_as_share=True), 1),  # 2 of 4
        (Draw(logit_bias={0: -9}, frequency_penalty=0.5, frequency_as_share=True), 2),
        (Draw(logit_bias={3: 1.8}, frequency_penalty=1.0, frequency_as_share=True), 3),
        (Draw(presence_penalty=2.0), 0),  # the prompt does not count
    ],
)
def test_penalties_and_bias(draw, token):
    logits = np.array([5.0, 4.0, 3.9, 3.0], np.float32)
    assert read(draw, logits, tokens=(0, 1, 2, 1)).token == token


def test_logprobs_are_the_models_own():
    exact = torch.tensor(LOGITS).log_softmax(-1)
    reading = read(Draw(temperature=0.5, logit_bias={9: 100}, logprobs=4, labels=(699, 3)))
    assert (reading.token, reading.logprob) == (9, pytest.approx(exact[9].item(), abs=1e-5))
    assert [token for token, _ in reading.top] == exact.topk(4).indices.tolist()
    assert reading.labels == pytest.approx(exact[[699, 3]].tolist(), abs=1e-5)


def test_a_mask_confines_the_draw():
    mask = np.packbits(np.isin(np.arange(700), [13, 699]), bitorder="little").tobytes()
    draws = (Draw(temperature=50.0, seed=seed) for seed in range(40))
    assert {read(draw, allowed=mask).token for draw in draws} == {13, 699}
    assert read(Draw(), allowed=bytes(88)) is None


@pytest.mark.parametrize("draw", [Draw(), Draw(temperature=1.0, top_p=0.9, top_k=3, logprobs=2)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_numbers_give_no_token(draw, value):
    assert read(draw, np.full(40, value, np.float32)) is None
