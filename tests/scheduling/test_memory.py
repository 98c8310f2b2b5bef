"""What windows and recurrent states cost, and how much of a prompt they let the cache keep."""

import itertools

import pytest

from paceline.records import CacheLayout, CacheScope
from tests.scheduling.harness import Drive, request

RECURRENT = CacheLayout(state_blocks=100)  # as Qwen3.5's smallest
MIXED_WINDOWS = CacheLayout(window_tokens=512, window_blocks=5)  # as Gemma 3's
ONLY_WINDOWS = CacheLayout(full_attention=False, window_tokens=4096, window_blocks=1)


@pytest.mark.parametrize("keeps_answers", [True, False])
@pytest.mark.parametrize("layout", [RECURRENT, MIXED_WINDOWS])
def test_each_turn_computes_only_what_is_new(layout, keeps_answers):
    """Templates drop a prompt's last tokens from the history, and some the answer's thought."""
    drive, history = Drive(layout=layout, kv_cache_tokens=30_000), []
    fresh, answer = itertools.count(100), 150
    for turn in range(10):
        message = list(itertools.islice(fresh, 90 + turn))
        history += message
        opening = [] if keeps_answers else [1, 2, 3, 4]
        before = drive.computed_prompt_tokens()
        drive.run(request(turn, history + opening, answer, drive.now))
        new = len(message) + (0 if keeps_answers else answer)
        assert drive.computed_prompt_tokens() - before <= new + 64
        history += [0] * answer if keeps_answers else list(itertools.islice(fresh, answer))


def test_a_recurrent_model_computes_a_system_prompt_once_and_a_shared_text_at_most_twice():
    def computed(system_tokens):
        drive, scope = Drive(layout=RECURRENT), CacheScope(system_tokens=system_tokens)
        for id in range(6):
            drive.run(request(id, [5] * 800 + [id + 10] * 100, 3, drive.now, scope=scope))
        return drive.computed_prompt_tokens()

    assert computed(system_tokens=800) == 800 + 6 * 100
    assert computed(system_tokens=0) == 2 * 800 + 6 * 100


@pytest.mark.parametrize("policy", ["deadline", "continuous"])
@pytest.mark.parametrize("layout", [RECURRENT, MIXED_WINDOWS])
def test_choices_compute_their_prompt_once(layout, policy):
    drive = Drive(layout=layout, policy=policy)
    drive.run(request("many", 1000, 5, n=8))
    assert drive.computed_prompt_tokens() <= 1000 + 7 * 16


def test_a_sliding_model_holds_only_its_window_however_long_the_text():
    drive = Drive(layout=ONLY_WINDOWS, kv_cache_tokens=4096 + 384 + 16, policy="continuous")
    assert drive.scheduler.max_length is None
    [long] = drive.run(request("long", 30_000, 100))
    assert (long.outcome, long.account.preemptions) == ("finished", 0)


def test_states_count_against_the_cache_and_many_run_at_once():
    drive = Drive(layout=RECURRENT, kv_cache_tokens=16 * 1100, policy="continuous")
    drive.run(*(request(id, 20, 30) for id in range(20)))
    assert max(step.running for step in drive.steps) == 10


def test_a_preempted_recurrent_sequence_goes_on_from_its_latest_snapshot():
    drive = Drive(layout=CacheLayout(state_blocks=4), max_num_seqs=1)
    [job] = drive.add(request("job", 100, 300, background=True))
    drive.run(until=lambda: job.sequences[0].output_tokens == 200)
    drive.run(request("chat", 10, 5, drive.now))
    assert job.account.preemptions == 1
    assert drive.computed_prompt_tokens() == 100 + 10 + 300 % 64
