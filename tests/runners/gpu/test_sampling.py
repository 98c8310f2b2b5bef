"""Given the same logits, the GPU picks the tokens that the native sampler does."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from paceline import _native
from paceline.records import Draw, Row
from paceline.runners.gpu.draws import DrawWriter
from paceline.runners.gpu.memo import Memo
from paceline.runners.gpu.sampling import sample

pytestmark = pytest.mark.gpu

VOCAB = 17_001  # three chunks, the last of them ragged
LOGITS = torch.tensor(np.random.default_rng(0).normal(scale=4, size=VOCAB)).bfloat16()
BEST = LOGITS.float().argsort(descending=True).tolist()


def row(draw, tokens=(0,), prompt_tokens=1, **more):
    return Row(0, [*tokens], prompt_tokens, 0, len(tokens), [], draw, **more)


def mask(*tokens):
    return np.packbits(np.isin(np.arange(VOCAB), tokens), bitorder="little").tobytes()


def picks(gpu, rows, logits=LOGITS, writer=None):
    records = gpu.upload((writer or DrawWriter(VOCAB, 4)).write(rows))
    return sample(logits.repeat(len(rows), 1).to(gpu.place), records).tolist()


def native(rows, logits=LOGITS):
    return [_native.sample(logits.float().numpy(), row).token for row in rows]


@pytest.mark.parametrize(
    "draw",
    [
        Draw(temperature=1.0),
        Draw(temperature=4.0, top_k=7),
        Draw(temperature=1.5, top_p=0.3),
        Draw(temperature=3.0, min_p=0.4),
        Draw(temperature=9.0, top_k=60, top_p=0.4, min_p=0.3),
    ],
    ids=["plain", "top_k", "top_p", "min_p", "all"],
)
def test_seeded_draws(gpu, draw):
    rows = [
        row(replace(draw, seed=2**64 - 1 - i // 2, choice=i % 2), tokens=[0] * (1 + i % 3))
        for i in range(6)
    ]
    expected = native(rows)
    assert picks(gpu, rows) == expected
    assert len({*expected}) > 2


def test_ties_and_extremes(gpu):
    logits = LOGITS.clone()
    logits[[16_999, 8197, 9000]] = 30
    rows = [
        row(Draw()),
        row(Draw(temperature=1e-40)),
        row(Draw(temperature=1e-4, seed=1)),
        row(Draw(temperature=100.0, top_k=2, seed=1)),  # all three of the tied stay
        row(Draw(temperature=100.0, top_p=1e-9)),
        row(Draw(temperature=100.0, min_p=1.0)),
        row(Draw(temperature=0.1, top_k=2**31 - 1)),
    ]
    assert picks(gpu, rows, logits) == native(rows, logits)
    assert picks(gpu, rows[:1], logits) == [8197]


def test_penalties_bias_and_masks(gpu):
    first, second, third = BEST[:3]
    history = {"tokens": [first, second, third, second], "prompt_tokens": 1}
    rows = [
        row(Draw(repetition_penalty=2.0), **history),
        row(Draw(presence_penalty=2.0), **history),  # the prompt does not count
        row(Draw(presence_penalty=-2.0), **history),
        row(Draw(frequency_penalty=2.0, logit_bias={first: -9, third: 2}), **history),
        row(Draw(frequency_penalty=2.0, frequency_as_share=True), **history),
        row(Draw(repetition_penalty=1.5), tokens=BEST[:1500], prompt_tokens=1400),
        row(Draw(repetition_penalty=3.0), tokens=BEST[-2:-1], allowed=mask(*BEST[-2:])),
        row(Draw(logit_bias={VOCAB - 1: 100.0})),
        row(Draw(logit_bias={first: 100.0}), allowed=mask(31, 32, VOCAB - 1)),
        row(Draw(temperature=50.0, top_k=5), allowed=mask(31, VOCAB - 1)),
    ]
    expected = native(rows)
    assert picks(gpu, rows) == expected
    assert len({*expected}) > 5


def test_a_draw_on_the_edge_of_a_chunk_picks_no_masked_token(gpu):
    """This seed's fraction of six weights rounds up to five, which the first chunk holds. A fused
    multiply-add does not round it, and leaves a remainder below zero for the second chunk."""
    allowed = [1, 2, 3, 4, 5, 9000]
    edge = row(Draw(temperature=1.0, seed=2_000_483), allowed=mask(*allowed))
    assert picks(gpu, [edge], torch.zeros(VOCAB))[0] in (5, 9000)


def test_penalties_follow_a_sequence_from_step_to_step(gpu):
    draw = Draw(frequency_penalty=0.7, repetition_penalty=1.05)
    tokens, writer = [BEST[0]], DrawWriter(VOCAB, 4)
    for _ in range(8):
        rows = [Row(0, tokens, 1, len(tokens) - 1, 1, [], draw)]
        (token,) = picks(gpu, rows, writer=writer)
        assert [token] == native(rows)
        tokens.append(token)
    assert 2 < len({*tokens}) < len(tokens)
    for other in ([Row(0, tokens, 1, 0, 1, [], draw)], [Row(0, [5] * 9, 1, 8, 1, [], draw)]):
        assert picks(gpu, other, writer=writer) == native(other)


def test_no_token_where_there_is_nothing_to_pick(gpu):
    hot = Draw(temperature=1.0, top_p=0.9, top_k=3)
    assert picks(gpu, [row(hot, allowed=mask()), row(Draw(), allowed=mask())]) == [-1, -1]
    for value in (torch.nan, torch.inf):
        logits = LOGITS.clone()
        logits[9000] = value
        assert picks(gpu, [row(hot), row(Draw())], logits) == [-1, -1]


def test_the_memo_keeps_live_sequences_and_forgets_the_rest():
    memo = Memo(seats=2)
    memo.put(0, "live")
    for ended in range(1, 100):
        memo.put(ended, "ended")
        assert memo.get(0) == "live"
    assert [memo.get(ended) for ended in range(1, 90)] == [None] * 89
