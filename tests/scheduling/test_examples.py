"""Worked examples with exact answers, against the real scheduler."""

import pytest

from tests.scheduling.harness import Drive, request, ttft


@pytest.mark.parametrize(
    ("seats", "waits", "latencies", "finished_at"),
    [
        (1, [0, 5, 9, 16, 14], [6, 10, 17, 20, 19], 28),
        (3, [0, 5, 4, 3, 5], [6, 13, 12, 11, 10], 19),
    ],
)
def test_static_batches_start_and_end_together(seats, waits, latencies, finished_at):
    drive = Drive("step=1,prefill_step=2", policy="static", max_num_seqs=seats)
    rows = zip("abcde", [4, 3, 6, 2, 3], [0, 1, 2, 3, 9], strict=True)
    requests = drive.run(*(request(id, 1, work, arrival) for id, work, arrival in rows))
    assert [r.account.started_at - r.arrival for r in requests] == waits
    assert [r.account.ended_at - r.arrival for r in requests] == latencies
    assert [ttft(r) for r in requests] == [wait + 3 for wait in waits]
    assert drive.now == finished_at


def twelve_together(prompt, answer):
    drive = Drive(policy="continuous", kv_cache_tokens=8000, max_num_seqs=8)
    return drive, drive.run(*(request(i, prompt, answer) for i in range(12)))


@pytest.mark.parametrize(
    ("prompt", "at_once", "held_by"), [(700, 8, "seats"), (1500, 5, "memory"), (3900, 2, "memory")]
)
def test_seats_or_memory(prompt, at_once, held_by):
    drive, requests = twelve_together(prompt, 100)
    assert max(step.running for step in drive.steps) == at_once
    assert {r.account.waited_for for r in requests[at_once:]} == {held_by}
    assert {r.account.waited_for for r in requests[:at_once]} == {None, "step_budget"}
    assert not any(r.account.preemptions for r in requests)


def test_answers_that_outgrow_memory_pause_the_newest():
    drive, requests = twelve_together(900, 400)
    assert max(step.running for step in drive.steps) == 8
    preempted = [id for step in drive.steps for id in step.preempted]
    assert preempted[:2] == ["7", "6"]
    assert drive.computed_prompt_tokens() > 12 * 900
    assert [r.sequences[0].output_tokens for r in requests] == [400] * 12


def test_continuous_batching():
    drive = Drive("step=1", policy="continuous")
    drive.run(request("A", 5, 4, 0), request("B", 5, 2, 1), request("C", 5, 2, 3))
    assert [(step.decode, list(step.prefill), step.finished) for step in drive.steps] == [
        ([], ["A"], []),
        (["A"], ["B"], []),
        (["A", "B"], [], ["B"]),
        (["A"], ["C"], ["A"]),
        (["C"], [], ["C"]),
    ]


@pytest.mark.parametrize(
    ("running", "waiting", "settings", "decode_steps"),
    [
        (8, 2, {}, 20),
        (8, 3, {}, 0),
        (1, 1, {}, 0),
        (64, 1, {}, 20),
        (8, 3, {"kv_cache_tokens": 8 * 112}, 99),  # no room until the answers end
        (30, 3, {"waiting_served_ratio": 0.1}, 0),  # 0.1 * 30 is just above 3 in floating point
        (8, 1, {"max_waiting_tokens": 0}, 0),
    ],
)
def test_admission_by_ratio(running, waiting, settings, decode_steps):
    drive = Drive("step=0.02", policy="waiting-ratio", max_num_seqs=128, **settings)
    drive.add(*(request(i, 4, 100) for i in range(running)))
    assert len(drive.step().prefill) == running
    late = drive.run(*(request(f"late{i}", 4, 100, drive.now) for i in range(waiting)))
    assert [r.account.started_at - r.arrival for r in late] == pytest.approx(
        [decode_steps * 0.02] * waiting
    )
    assert not any(step.prefill and step.decode for step in drive.steps)


def test_waiting_ratio_reserves_only_so_much_and_preempts_only_what_outgrows_it():
    drive = Drive("step=1", policy="waiting-ratio", kv_cache_tokens=2400)
    endless, short = drive.run(request("endless", 16, 2000), request("short", 300, 1000, 500))
    assert short.account.started_at == 500
    assert (endless.account.preemptions, short.account.preemptions) == (1, 0)
    assert endless.sequences[0].output_tokens == 2000
