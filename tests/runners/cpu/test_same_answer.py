"""Neighbours, chunks, blocks and threads never change a bit of a sequence's results."""

import random

import pytest

from paceline.models import load_model
from paceline.records import BLOCK_TOKENS, Draw, Row, Step
from paceline.runners.cpu.runner import CpuRunner

BLOCKS = 160
DRAW = Draw(temperature=0.9, top_p=0.9, seed=5, logprobs=3, repetition_penalty=1.2)


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model(num_attention_heads=6, hidden_size=96, intermediate_size=200))


def alone(runner, tokens):
    """What follows each prefix of `tokens`, computed a token at a time."""
    results = {}
    for end in range(1, len(tokens) + 1):
        result = runner.run(Step([Row(0, tokens, 1, end - 1, 1, [*range(BLOCKS)], DRAW)]))
        results[end] = result.tokens[0], result.logprobs[0]
    return results


@pytest.mark.parametrize("quantization", ["int8", "int4", "none"])
def test_any_batch_gives_the_bits_of_a_run_alone(model, quantization):
    rng = random.Random(0)
    sequences = [[rng.randrange(320) for _ in range(size)] for size in (530, 260, 129, 40, 17, 3)]
    single = CpuRunner(model, quantization, BLOCKS * BLOCK_TOKENS, threads=1)
    expected = [alone(single, tokens) for tokens in sequences]
    for threads in (1, 2, 3, 16, 64):
        runner = CpuRunner(model, quantization, BLOCKS * BLOCK_TOKENS, threads)
        for _ in range(2):  # the second time, blocks hold what other sequences left in them
            free = rng.sample(range(BLOCKS), BLOCKS)
            tables = [[free.pop() for _ in tokens[::BLOCK_TOKENS]] for tokens in sequences]
            done = [0] * len(sequences)
            while unfinished := [i for i, at in enumerate(done) if at < len(sequences[i])]:
                rows = []
                for i in rng.sample(unfinished, rng.randint(1, len(unfinished))):
                    count = min(rng.choice([1, 1, 2, 7, 16, 45, 150]), len(sequences[i]) - done[i])
                    rows.append(Row(i, sequences[i], 1, done[i], count, tables[i], DRAW))
                    done[i] += count
                result = runner.run(Step(rows))
                for i in result.tokens:
                    assert (result.tokens[i], result.logprobs[i]) == expected[i][done[i]]


def test_a_row_can_read_a_copy_and_a_block_written_in_its_own_step(model):
    tokens = list(range(50, 90))
    runner = CpuRunner(model, "int8", BLOCKS * BLOCK_TOKENS, threads=2)
    expected = alone(runner, tokens)[40]
    borrower = Row(1, tokens, 1, 16, 24, [100, 103, 104], DRAW)
    result = runner.run(Step([borrower, Row(0, tokens, 1, 0, 39, [100, 101, 102], None)]))
    assert (result.tokens[1], result.logprobs[1]) == expected
    result = runner.run(Step([Row(2, tokens, 1, 39, 1, [100, 101, 110], DRAW)], [(102, 110)]))
    assert (result.tokens[2], result.logprobs[2]) == expected


@pytest.mark.parametrize("as_share", [False, True])
def test_each_draft_is_drawn_after_as_a_real_token_would_be(tiny_model, as_share):
    runner = CpuRunner(load_model(tiny_model()), "int8", BLOCKS * BLOCK_TOKENS, threads=2)
    penalty = {"frequency_penalty": -2.0, "frequency_as_share": as_share}
    draw = Draw(temperature=0.3, seed=5, logprobs=2, repetition_penalty=0.9, **penalty)
    tokens, logprobs = [7, 8], []
    for start, count in [(0, 2), *((at, 1) for at in range(2, 17))]:
        result = runner.run(Step([Row(0, tokens, 2, start, count, [0, 1], draw)]))
        tokens, logprobs = tokens + result.tokens[0], logprobs + result.logprobs[0]
    for right in (0, 6, 15):
        drafts = [*tokens[2 : 2 + right], (tokens[2 + right] + 1) % 320, 9]
        result = runner.run(Step([Row(0, tokens[:2], 2, 0, 2, [2, 3], draw, drafts=drafts)]))
        assert result.tokens[0] == tokens[2 : 3 + right]
        assert result.logprobs[0] == logprobs[: 1 + right]
