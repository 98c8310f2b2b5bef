"""What holds under every policy: limits, sharing, preemption, aborts and the time accounts."""

import sys

import pytest

from paceline.errors import InvalidRequest
from paceline.records import CacheScope, StepResult
from paceline.scheduling.memory import hashes as hashing
from tests.scheduling.harness import POLICIES, Drive, request

every_policy = pytest.mark.parametrize("policy", POLICIES)


def test_a_prompt_must_leave_room_for_an_answer_and_a_generous_limit_is_clamped():
    drive = Drive(kv_cache_tokens=256)
    for tokens in (256, 257, 300):
        with pytest.raises(InvalidRequest, match=rf"{tokens} tokens.* 256 \(--kv-cache-tokens\)"):
            drive.add(request("big", tokens, 1))
    fits, generous = drive.run(request("fits", 255, 10), request("hi", 2, 1_000_000))
    assert [each.sequences[0].output_tokens for each in (fits, generous)] == [1, 254]
    assert generous.sequences[0].finish_reason == "length"


@pytest.mark.parametrize(
    ("bad", "field"),
    [(request(0, 0, 1), "prompt"), (request(0, 1, 0), "max_tokens"), (request(0, 1, 1, n=0), "n")],
)
def test_an_impossible_request_names_its_field(bad, field):
    with pytest.raises(InvalidRequest) as refusal:
        Drive().add(bad)
    assert refusal.value.field == field


@every_policy
@pytest.mark.parametrize("budget", [50, 384, 5000])
def test_requests_that_arrive_together_compute_their_prefix_once(policy, budget):
    drive = Drive(policy=policy, max_num_batched_tokens=budget)
    requests = drive.run(*(request(i, [7] * 320 + [i] * 10, 3) for i in range(6)))
    assert drive.computed_prompt_tokens() == 320 + 6 * 10
    assert sum(each.account.cached_tokens for each in requests) == 5 * 320


@every_policy
@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("seats", [1, 64])
@pytest.mark.parametrize("prompt", [1, 5, 32, 33, 100])
def test_siblings_share_their_prompt_to_the_last_token(policy, prefix_cache, seats, prompt):
    drive = Drive(policy=policy, prefix_cache=prefix_cache, max_num_seqs=seats)
    (family,) = drive.run(request("family", prompt, 1, n=4))
    assert drive.computed_prompt_tokens() == prompt + 3
    assert family.account.cached_tokens == 0


def test_without_the_prefix_cache_requests_share_nothing():
    drive = Drive(prefix_cache=False)
    drive.run(request(0, [7] * 100, 2, n=2), request(1, [7] * 100, 2, 5, n=2))
    assert drive.computed_prompt_tokens() == 2 * 101


@pytest.mark.parametrize(
    ("first", "second", "cached"),
    [
        (CacheScope(), CacheScope(), 96),
        (CacheScope("ann", None, 40), CacheScope("ann", None, 40), 96),
        (CacheScope("ann", None, 40), CacheScope("bob", None, 40), 32),
        (CacheScope("ann", None, 40), CacheScope("bob", None, 100), 32),
        (CacheScope("ann", None, 40), CacheScope(), 32),
        (CacheScope("ann"), CacheScope("bob"), 0),
        (CacheScope(salt="a"), CacheScope(salt="a"), 96),
        (CacheScope(None, "a", 40), CacheScope(None, "b", 40), 0),
        (CacheScope(salt="a"), CacheScope(), 0),
        (CacheScope(salt="a"), CacheScope(user="a"), 0),
    ],
)
@pytest.mark.parametrize("later", [0, 5])
def test_users_share_only_the_system_message_and_salts_nothing(first, second, cached, later):
    drive = Drive()
    drive.run(request(0, [7] * 100, 1, scope=first), request(1, [7] * 100, 1, later, scope=second))
    assert drive.computed_prompt_tokens() == 200 - cached


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    drive = Drive(kv_cache_tokens=16 * 9)

    def cached(token, blocks=4):
        return drive.run(request(token, [token] * (16 * blocks + 1), 1, drive.now))[
            0
        ].account.cached_tokens

    assert [cached(1), cached(2), cached(1)] == [0, 0, 64]
    assert cached(3, blocks=2) == 0
    assert [cached(1), cached(2)] == [64, 32]


def test_blank_blocks_are_used_again_before_new_memory_is_touched():
    drive, touched = Drive(prefix_cache=False), set()
    for index in range(20):
        drive.add(request(index, 64, 1))
        step = drive.scheduler.plan(0)
        touched.update(step.rows[0].blocks)
        drive.scheduler.commit(step, StepResult({step.rows[0].sequence_id: [0]}), 0)
    assert touched == {0, 1, 2, 3}


@pytest.mark.parametrize("policy", ["static", "continuous", "deadline"])
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_the_oldest_always_advances_and_preemptions_are_few(policy, prefix_cache):
    drive = Drive(policy=policy, kv_cache_tokens=128, prefix_cache=prefix_cache)
    requests = drive.run(*(request(i, 40, 80) for i in range(3)))
    assert all("0" in step.decode for step in drive.steps[1:80])
    assert requests[0].account.preemptions == 0
    assert 1 <= sum(each.account.preemptions for each in requests) <= 3
    assert [each.sequences[0].output_tokens for each in requests] == [80] * 3


def test_a_failed_step_ends_only_its_own_requests_and_publishes_nothing():
    drive = Drive(max_num_seqs=1)
    first, second = drive.add(request(0, [7] * 100, 2), request(1, [7] * 100, 2))
    assert drive.scheduler.fail(drive.scheduler.plan(0), 1) == [first]
    drive.now = 1
    drive.run()
    assert (first.outcome, second.outcome, second.account.cached_tokens) == (
        "failed",
        "finished",
        0,
    )


def test_a_failed_step_also_ends_a_request_that_had_only_a_block_to_copy():
    drive = Drive(policy="continuous")
    [siblings] = drive.add(request("siblings", 20, 1, n=2))
    drive.step()
    step = drive.scheduler.plan(drive.now)
    assert step.copies
    step.rows.clear()  # as when streams leave the second sibling no time
    step.sequences.clear()
    assert drive.scheduler.fail(step, drive.now) == [siblings]


def test_scored_siblings_are_expected_to_compute_their_whole_prompt():
    drive = Drive(policy="continuous", max_num_seqs=1)
    [scored] = drive.add(request("scored", 100, 1, n=2, prompt_logprobs=0))
    drive.step()
    assert scored.sequences[1].expected_start == 0
    assert drive.step().prefill == {"scored": 100}


def test_aborting_the_last_of_a_static_batch_releases_the_rest():
    drive = Drive(policy="static")
    quick, slow = drive.add(request("quick", 5, 1), request("slow", 5, 100))
    assert drive.step().finished == []
    assert drive.scheduler.abort(slow, drive.now) == [slow, quick]
    assert (slow.outcome, quick.outcome) == ("aborted", "finished")


def test_timing_says_where_every_millisecond_went():
    drive = Drive("step=1,prefill_step=2", policy="waiting-ratio", max_num_seqs=2)
    first, _, third = drive.run(request(0, 5, 4, 0), request(1, 5, 9, 4), request(2, 5, 1, 5))
    first.intake_seconds = 0.5
    timing = first.timing(first.account.ended_at + 0.25)
    assert (timing.queue_ms, timing.prefill_ms, timing.decode_ms) == (0, 3000, 3000)
    assert (timing.paused_ms, timing.other_ms, timing.total_ms) == (3000, 750, 9750)
    assert (timing.ttft_ms, timing.waited_for) == (3500, "policy")
    timing = third.timing(third.account.ended_at)
    assert (timing.queue_ms, timing.waited_for) == (4000, "seats")


@every_policy
@pytest.mark.parametrize("kind", ["one user", "many users", "background"])
def test_a_step_does_no_more_work_when_the_queue_is_long(policy, kind):
    """Counts lines of Python run, which unlike time is the same on every machine."""

    def lines_run(queued):
        drive, lines = Drive(policy=policy, max_num_seqs=8), 0
        for i in range(queued):
            user = str(i) if kind == "many users" else None
            drive.add(request(i, 40, 10, user=user, background=kind == "background"))

        def count(frame, event, argument):
            nonlocal lines
            lines += 1
            return count

        before = sys.gettrace()
        sys.settrace(count)
        try:
            for _ in range(40):
                drive.step()
        finally:
            sys.settrace(before)
        return lines

    assert lines_run(1000) < 1.1 * lines_run(100)


def test_a_cached_prompt_is_hashed_once_however_many_siblings_arrive_with_it(monkeypatch):
    drive, hashes, real = Drive(), [], hashing.blake2b
    [first] = drive.run(request("first", 1601, 1))
    monkeypatch.setattr(hashing, "blake2b", lambda *a, **k: hashes.append(1) or real(*a, **k))
    again = request("again", 1, 1, n=50)
    again.prompt = first.prompt
    drive.add(again)
    assert [each.computed for each in again.sequences] == [1600] * 50
    assert len(hashes) == 100
