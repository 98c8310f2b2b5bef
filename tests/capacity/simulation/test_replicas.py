import pytest

from paceline import Traffic, simulate
from paceline.errors import PacelineError

ONE_AT_A_TIME = {"cost": "step=1", "policy": "continuous", "max_num_seqs": 1}


def row(arrival, output=1, prompt=1, **others):
    return {"arrival": arrival, "prompt_tokens": prompt, "output_tokens": output, **others}


def test_each_request_goes_to_the_replica_with_the_fewest_open_at_that_moment():
    rows = [row(0, 10), row(0, 2), row(1.5, 1), row(2.5, 1), row(3.5, 1)]
    run = simulate(rows, replicas=2, **ONE_AT_A_TIME)
    # At 1.5 each has one open, so the first is chosen, though its own is the longer.
    assert [request.latency for request in run.requests] == [10, 2, 9.5, 1, 1]
    assert run.summary.busy_share == pytest.approx(15 / 22)
    assert run.settings["replicas"] == 2


def test_one_replica_is_the_same_as_none():
    traffic = Traffic(rate=0.3, requests=50, output_tokens="1-5")
    assert simulate(traffic, replicas=1, **ONE_AT_A_TIME) == simulate(traffic, **ONE_AT_A_TIME)


def test_two_replicas_behind_one_router_wait_less_than_two_with_half_the_traffic_each():
    def mean_wait(replicas):
        traffic = Traffic(rate=0.7 * replicas, requests=3000, prompt_tokens=1, output_tokens=1)
        return simulate(traffic, replicas=replicas, **ONE_AT_A_TIME).summary.wait.mean

    assert 0.3 < mean_wait(2) / mean_wait(1) < 0.7


def test_a_shared_start_returns_to_the_replica_that_has_it():
    order = "ababbaab"
    rows = [
        row(0.1 * min(n, 1) + 2 * max(0, n - 1), prompt=100, prefix_id=name, prefix_tokens=96)
        for n, name in enumerate(order)
    ]
    run = simulate(rows, replicas=2, **ONE_AT_A_TIME)
    assert [request.cached_tokens for request in run.requests] == [0, 0, *[96] * 6]


def test_the_queue_limit_is_for_each_replica():
    run = simulate([row(0)] * 5, replicas=2, max_concurrent_requests=2, **ONE_AT_A_TIME)
    assert [request.failure for request in run.requests] == [*[None] * 4, "queue_full"]


def test_clients_in_a_closed_loop_keep_every_replica_busy():
    traffic = Traffic(clients=3, requests=30, prompt_tokens=1, output_tokens=2)
    assert simulate(traffic, replicas=3, **ONE_AT_A_TIME).summary.finished_at == 20


def test_steps_of_several_replicas_are_refused():
    with pytest.raises(PacelineError, match="one replica only"):
        simulate([row(0)], replicas=2, steps=True)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    ("second", "cached"),
    [({}, 320), ({"user": "bob"}, 64), ({"user": None}, 64), ({"cache_salt": "b"}, 0)],
)
def test_users_and_salts_share_what_they_do_on_a_server(replicas, second, cached):
    first = {"arrival": 0, "prompt_tokens": 400, "output_tokens": 1, "user": "ann"}
    first |= {"prefix_id": "text", "prefix_tokens": 320, "system_tokens": 70}
    run = simulate([first, first | {"arrival": 5} | second], cost="step=0.1", replicas=replicas)
    assert run.requests[1].cached_tokens == cached
    assert simulate(run, cost="step=0.1").requests[1].cached_tokens == cached
