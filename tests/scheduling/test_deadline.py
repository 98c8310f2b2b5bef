"""The promises of the deadline policy, on a virtual clock."""

import pytest

from paceline.scheduling import StepCost, Targets
from paceline.scheduling.policies.deadline import BACKGROUND_PATIENCE
from tests.scheduling.harness import SMALL_CPU, Drive, request, ttft

WITH_ATTENTION = f"{SMALL_CPU},attention_pair=0.0000005,weight_read=0.004"


def flood(seconds, every, prompt=40, output=2, **more):
    return [
        request(f"f{i}", prompt, output, i * every, **more) for i in range(int(seconds / every))
    ]


def job(count, **more):
    return [request(f"job{i}", 300, 8, background=True, **more) for i in range(count)]


def test_a_scored_prompt_keeps_the_gap_too():
    drive = Drive("step=0.005,prompt_token=0.001,decode_token=0.002")
    drive.run(request("a", 20, 200), request("scored", 900, 1, 0.2, prompt_logprobs=0))
    chunks = [step.prefill["scored"] for step in drive.steps if "scored" in step.prefill]
    assert 0.07 < 0.005 + 0.002 * (1 + max(chunks)) == pytest.approx(drive.largest_gap("a"))
    assert drive.largest_gap("a") <= 0.1


@pytest.mark.parametrize("user", [None, "ann"])
def test_a_long_prompt_neither_freezes_streams_nor_holds_up_a_short_one(user):
    drive = Drive(WITH_ATTENTION, noise=0.15)
    *_, long, short = drive.run(
        request("a", 20, 200, user=user),
        request("b", 20, 200, user=user),
        request("long", 1800, 1, 0.2, user=user),
        request("short", 10, 1, 0.3, user=user),
    )
    assert long.account.ended_at < drive.token_times["a"][-1]
    assert 0.08 < max(drive.largest_gap("a"), drive.largest_gap("b")) <= 0.1
    assert ttft(short) < 0.2
    assert ttft(long) < 4


def test_a_short_prompt_passes_a_longer_one_only_while_that_stays_on_time():
    drive = Drive(max_num_batched_tokens=50)
    long, short = drive.run(request("long", 600, 1), request("short", 50, 1, 0.1))
    assert short.account.first_token_at < long.account.first_token_at <= 1
    drive = Drive(max_num_batched_tokens=50)
    long, short = drive.run(request("long", 850, 1), request("short", 200, 1, 0.5))
    assert long.account.first_token_at <= short.account.first_token_at
    assert max(ttft(long), ttft(short)) <= 1


def test_it_gives_up_one_first_token_to_save_several():
    def on_time(policy):
        requests = [request("big", 900, 1), *(request(i, 200, 1) for i in range(4))]
        return [ttft(each) <= 1 for each in Drive(policy=policy).run(*requests)]

    assert on_time("deadline") == [False, True, True, True, True]
    assert sum(on_time("continuous")) == 0


def test_a_cached_prompt_counts_as_short():
    drive = Drive()
    (first,) = drive.run(request("first", 3000, 1))
    drive.add(*(request(i, 3000, 1, drive.now) for i in range(3)))
    (again,) = drive.run(request("again", first.prompt, 1, drive.now))
    assert ttft(again) < 0.1


def test_siblings_count_their_shared_prompt_once():
    drive = Drive()
    backlog = [request(i, 3000, 1) for i in range(3)]
    (family, *_) = drive.run(request("family", 600, 1, n=4), *backlog)
    assert family.account.ended_at <= 1


def test_streams_are_admitted_only_as_far_as_they_can_keep_a_gap_that_was_given():
    drive = Drive("step=0.005,prompt_token=0.004,decode_token=0.004", noise=0.15, gap=0.1)
    requests = drive.run(*(request(i, 4, 60) for i in range(40)))
    assert max(drive.largest_gap(each.id) for each in requests) <= 0.1
    assert max(len(step.decode) for step in drive.steps) >= 17
    assert requests[-1].account.waited_for == "policy"


def test_a_wrong_step_cost_is_corrected_while_serving():
    drive = Drive(believed_cost="step=0.01,prompt_token=0.0004,decode_token=0.0004", gap=0.1)
    drive.run(request("stream", 10, 150), request("long", 20_000, 1))
    beside_stream = [step.seconds for step in drive.steps if step.decode and step.prefill]
    assert beside_stream[0] > 0.15
    assert all(0.06 < seconds <= 0.1 for seconds in beside_stream[30:])


@pytest.mark.parametrize("targets", [{"gap": 0.001}, {"ttft": 0.001}, {"ttft": 1e-6, "gap": 1e-6}])
def test_a_target_that_cannot_be_met_never_stops_progress(targets):
    drive = Drive(**targets)
    requests = drive.run(*(request(i, 100, 50) for i in range(8)), *job(1))
    assert {each.outcome for each in requests} == {"finished"}
    assert max(len(step.decode) for step in drive.steps) > 1
    usual = Drive()
    usual.run(*(request(i, 100, 50) for i in range(8)), *job(1))
    assert drive.now < 1.5 * usual.now


@pytest.mark.parametrize("limits", [{}, {"max_num_seqs": 3}, {"kv_cache_tokens": 2048}])
def test_a_late_prompt_gets_its_turn_amid_a_flood_of_short_ones(limits):
    drive, long = Drive(**limits), request("long", 1800, 1, 0.5)
    drive.run(long, *flood(60, every=0.03), until=lambda: long.outcome)
    assert long.outcome == "finished"
    assert drive.now < 60, "the flood must outlast it"
    usual = Drive(policy="continuous", **limits)
    others = usual.run(request("long", 1800, 1, 0.5), *flood(5, every=0.03))
    assert ttft(others[0]) < ttft(long) <= 2 * max(map(ttft, others)) + 1


@pytest.mark.parametrize("limits", [{}, {"max_num_seqs": 8}, {"kv_cache_tokens": 4096}])
@pytest.mark.parametrize("cost", [SMALL_CPU, "step=0.005,prompt_token=0.003,decode_token=0.003"])
@pytest.mark.parametrize("arrival", [0, 3, 20])
def test_one_user_with_fifty_requests_does_not_shut_out_another_with_one(limits, cost, arrival):
    drive, single = Drive(cost, gap=0.1, **limits), request("single", 48, 20, arrival, user="bob")
    many = [request(i, 48, 2000, user="ann") for i in range(50)]
    drive.run(*many, single, until=lambda: single.outcome)
    assert ttft(single) <= 1
    assert drive.largest_gap("single") <= 0.1


def test_a_second_user_stays_on_time_beside_a_backlog_of_minutes():
    drive, chat = Drive(), flood(60, every=2, prompt=96, output=48, user="bob")
    backlog = [request(i, 96, 48, user="ann") for i in range(500)]
    drive.run(*backlog, *chat, until=lambda: chat[-1].outcome)
    assert not backlog[-1].outcome
    assert max(map(ttft, chat)) <= 1


def test_a_preempted_stream_returns_before_anyone_new():
    drive = Drive(kv_cache_tokens=320)
    first = [request(name, 100, 150, user=name) for name in ("ann", "bob")]
    later = [request(i, 20, 1, 0.7, user=str(i)) for i in range(5)]
    drive.run(*first, *later)
    [at] = [at for at, step in enumerate(drive.steps) if step.preempted]
    assert drive.steps[at].end < 0.7 + min(map(ttft, later))
    assert next(iter(next(s.prefill for s in drive.steps[at:] if s.prefill))) == "bob"


def test_default_targets_follow_the_measured_cost_both_ways():
    busy = "step=0.075,prompt_token=0.015,decode_token=0.015"
    drive = Drive(believed_cost=busy)
    assert drive.scheduler.targets.ttft > 3 and drive.scheduler.targets.gap > 0.7
    drive.run(*flood(10, every=0.5, prompt=96, output=48))
    assert drive.scheduler.targets == Targets(1, 0.1)
    drive.cost = StepCost.parse(busy)
    drive.run(*(request(i, 96, 48, drive.now + 5 * i) for i in range(10)))
    assert drive.scheduler.targets.ttft > 2 and drive.scheduler.targets.gap > 0.4


def test_users_take_turns_once_they_are_late():
    drive = Drive(max_num_seqs=1)
    many = [request(f"ann{i}", 2000, 1, user="ann") for i in range(5)]
    drive.run(*many, request("bob0", 2000, 1, user="bob"), request("bob1", 2000, 1, user="bob"))
    finished = [id for step in drive.steps for id in step.finished]
    assert finished == ["ann0", "bob0", "ann1", "bob1", "ann2", "ann3", "ann4"]


def test_background_work_takes_what_chat_leaves():
    alone = Drive(noise=0.15)
    alone.run(*job(200), until=lambda: alone.now > 20)
    drive, chat = Drive(noise=0.15), flood(20, every=0.7, prompt=96, output=48)
    drive.run(*job(200), *chat, until=lambda: chat[-1].outcome)
    assert max(map(ttft, chat)) <= 1
    assert max(drive.largest_gap(each.id) for each in chat) <= 0.1

    def tokens_per_second(run):
        return (run.computed_prompt_tokens() + sum(len(s.decode) for s in run.steps)) / run.now

    assert tokens_per_second(drive) > 0.85 * tokens_per_second(alone)


@pytest.mark.parametrize("limits", [{"max_num_seqs": 4}, {"kv_cache_tokens": 1280}])
def test_background_work_yields_seats_and_memory(limits):
    drive, chat = Drive(**limits), request("chat", 300, 30, 2)
    background = [request(i, 200, 300, background=True) for i in range(8)]
    drive.run(*background, chat)
    assert ttft(chat) <= 1
    assert chat.account.waited_for is None
    assert chat.account.preemptions == 0
    assert any(each.account.preemptions for each in background)
    assert {each.outcome for each in background} == {"finished"}


def test_background_work_alone_takes_steps_of_half_the_ttft_unless_offline():
    def longest_step(**settings):
        drive = Drive(ttft=0.4, max_num_batched_tokens=1000, **settings)
        drive.run(*job(10))
        return max(step.seconds for step in drive.steps)

    assert longest_step() == pytest.approx(0.2, abs=0.002)
    assert longest_step(preset="offline") > 1


def test_offline_keeps_a_gap_only_if_one_is_given():
    def largest_gap(**settings):
        drive = Drive(preset="offline", **settings)
        drive.run(request("stream", 10, 50), request("long", 3000, 1, 0.1))
        return drive.largest_gap("stream")

    assert largest_gap() > 1
    assert largest_gap(gap=0.2) <= 0.2


def test_background_work_is_not_starved_by_endless_interactive_work():
    drive, (first, second) = Drive(), job(2)
    drive.run(*flood(80, every=0.043), first, second, until=lambda: drive.now > 79)
    assert BACKGROUND_PATIENCE <= first.account.ended_at < BACKGROUND_PATIENCE + 10
    assert 2 * BACKGROUND_PATIENCE <= second.account.ended_at < 2 * BACKGROUND_PATIENCE + 10


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_nobody_is_preempted_for_a_newcomer_who_would_still_not_fit(prefix_cache):
    drive = Drive(kv_cache_tokens=1600, prefix_cache=prefix_cache)
    _, second, newcomer = drive.run(
        request("large", 900, 100, user="ann"),
        request("small", 250, 100, arrival=1, user="ann"),
        request("newcomer", 800, 5, arrival=1.5, user="bob"),
    )
    assert (second.account.preemptions, newcomer.outcome) == (0, "finished")
