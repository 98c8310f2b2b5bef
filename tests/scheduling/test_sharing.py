"""Several real schedulers on one virtual clock: whose step is next, and who is in memory."""

import random
from collections import Counter, deque
from itertools import pairwise

import pytest

from paceline.records import StepResult
from paceline.scheduling import Scheduler, StepCost
from paceline.scheduling.sharing.residency import (
    BACKGROUND_STAY_SECONDS,
    Demand,
    Residency,
    Swap,
    demand_of,
)
from paceline.scheduling.sharing.turns import BACKGROUND_TURN_SECONDS, Turns, claim_of
from paceline.settings import Settings
from tests.scheduling.harness import POLICIES, request, ttft

CHAT = "step=0.005,prompt_token=0.0008,decode_token=0.001"
QUICK = "step=0.001,prompt_token=0.0002,decode_token=0.0002"
SLOW = "step=0.01,prompt_token=0.005,decode_token=0.005"  # a whole step takes two seconds
BUSY, QUEUED = Demand(True, must_finish=True), Demand(True, must_finish=False)


class Machine:
    """What `SharedLoops` does, with steps that take what their cost says, give or take a tenth."""

    def __init__(self, **models):
        self.costs = {name: StepCost.parse(cost) for name, (cost, _) in models.items()}
        self.schedulers = {
            name: Scheduler(Settings(**settings).resolved(), self.costs[name])
            for name, (_, settings) in models.items()
        }
        self.turns, self.now, self.chance = Turns(), 0.0, random.Random(0)
        self.seconds, self.gaps, self.steps = Counter(), [], []
        self.endless = {}  # by model: makes the next request, and how many to keep open

    def run(self, arrivals, seconds):
        pending = deque(sorted(arrivals, key=lambda pair: pair[1].arrival))
        while self.now < seconds:
            while pending and pending[0][1].arrival <= self.now:
                name, arrived = pending.popleft()
                self.schedulers[name].add(arrived)
            for name, (make, count) in self.endless.items():
                while self.schedulers[name].load().requests < count:
                    self.schedulers[name].add(make(self.now))
            if not self.step():
                self.now = pending[0][1].arrival if pending else seconds

    def step(self):
        claims = {name: claim_of(scheduler) for name, scheduler in self.schedulers.items()}
        if not (turn := self.turns.choose(claims, self.now)):
            return False
        scheduler, start = self.schedulers[turn.model], self.now
        step = scheduler.plan(start, most_seconds=turn.most_seconds)
        self.now += self.costs[turn.model].seconds(step.work) * self.chance.uniform(0.9, 1.1)
        tokens = {row.sequence_id: [0] for row in step.rows if row.readout}
        scheduler.commit(step, StepResult(tokens), self.now)
        self.turns.note(turn, start, self.now)
        self.seconds[turn.model] += self.now - start
        self.steps.append((turn.model, self.now))
        self.gaps += step.gaps.values() if turn.model == "chat" else ()
        return True


def chats(seconds, rate=1.5, seed=0):
    chance, at, made = random.Random(seed), 0.0, []
    while (at := at + chance.expovariate(rate)) < seconds:
        made.append(("chat", request(at, chance.randint(20, 200), chance.randint(16, 64), at)))
    return made


@pytest.mark.parametrize(
    ("cost", "settings", "tokens", "open_requests", "background"),
    [
        (QUICK, {}, 2000, 8, False),  # always late
        (QUICK, {}, 1200, 4, False),  # always just on time, so its deadlines come first
        (QUICK, {}, 2000, 1, False),
        (SLOW, {"preset": "offline"}, 500, 4, False),
        (SLOW, {"policy": "continuous"}, 500, 4, False),
        (SLOW, {}, 500, 4, True),
    ],
)
def test_chat_is_on_time_beside_an_endless_job_which_gets_the_rest(
    cost, settings, tokens, open_requests, background
):
    machine, arrivals = Machine(chat=(CHAT, {}), job=(cost, settings)), chats(80)
    machine.endless["job"] = (
        lambda now: request(now, tokens, 1, now, background=background),
        open_requests,
    )
    machine.run(arrivals, 90)
    assert len(arrivals) > 100 and all(each.outcome == "finished" for _, each in arrivals)
    assert sum(ttft(each) <= 1 for _, each in arrivals) >= 0.99 * len(arrivals)
    assert sum(gap <= 0.1 for gap in machine.gaps) >= 0.99 * len(machine.gaps)
    assert machine.seconds["job"] > 0.6 * machine.now


def test_the_earlier_deadline_goes_first():
    machine = Machine(patient=(CHAT, {"ttft": "5s"}), urgent=(CHAT, {}))
    patient, urgent = request("a", 500, 1), request("b", 500, 1)
    machine.run([("patient", patient), ("urgent", urgent)], 5)
    assert urgent.account.first_token_at <= patient.account.started_at


@pytest.mark.parametrize("policy", POLICIES)
def test_two_overloaded_models_share_the_time(policy):
    machine = Machine(chat=(CHAT, {"policy": policy}), job=(QUICK, {}))
    machine.endless["chat"] = (lambda now: request(now, 300, 20, now), 40)
    machine.endless["job"] = (lambda now: request(now, 2000, 1, now), 8)
    machine.run([], 30)
    assert min(machine.seconds.values()) > 0.2 * machine.now


def test_streams_that_fill_their_gap_still_leave_a_share():
    machine = Machine(chat=(CHAT, {"max_num_seqs": 128}), job=(QUICK, {}))
    machine.endless["job"] = (lambda now: request(now, 2000, 1, now), 2)
    machine.run([("chat", request(number, 1, 1000)) for number in range(70)], 20)
    assert machine.seconds["job"] > 0.15 * machine.now


def test_background_work_yields_to_another_models_prompts_but_does_not_starve():
    machine = Machine(chat=(CHAT, {}), job=(QUICK, {}))
    machine.endless["chat"] = (lambda now: request(now, 300, 1, now), 8)
    machine.endless["job"] = (lambda now: request(now, 300, 1, now, background=True), 8)
    machine.run([], 30)
    times = [0, *(at for name, at in machine.steps if name == "job"), machine.now]
    assert max(b - a for a, b in pairwise(times)) < BACKGROUND_TURN_SECONDS + 0.5
    assert machine.seconds["job"] < 0.1 * machine.now


def residency(bound, loaded, **sizes):
    made = Residency(bound, sizes, loaded)
    for at, name in enumerate(loaded):  # so the first is the least recently used
        made.note_step(name, at, at + 0.1)
    return made


def test_the_least_recently_used_idle_model_makes_room_and_no_more_than_needed():
    assert residency(10, "abc", a=3, b=3, c=3, d=3).plan({"d": QUEUED}, 9) == Swap(["a"], "d")
    busy_a = {"a": BUSY, "d": QUEUED}
    assert residency(10, "abc", a=3, b=3, c=3, d=3).plan(busy_a, 9) == Swap(["b"], "d")
    assert residency(10, "ab", a=1, b=8, d=8).plan({"d": QUEUED}, 9) == Swap(["b"], "d")
    assert residency(10, "a", a=1, d=8).plan({"d": QUEUED}, 9) == Swap([], "d")


@pytest.mark.parametrize(("interactive", "stay"), [(True, 1), (False, BACKGROUND_STAY_SECONDS)])
def test_a_model_that_is_never_idle_has_its_stay_and_is_then_drained(interactive, stay):
    plan, waiting = residency(10, "a", a=8, b=8), Demand(interactive, must_finish=False)
    plan.note_step("a", 0, stay - 0.2)
    assert (plan.plan({"a": BUSY, "b": waiting}, 1), plan.draining) == (None, [])
    plan.note_step("a", 0, 0.2)
    assert (plan.plan({"a": BUSY, "b": waiting}, 2), plan.draining) == (None, ["a"])
    assert plan.plan({"a": QUEUED, "b": waiting}, 3) == Swap(["a"], "b")
    assert plan.plan({"a": QUEUED, "b": waiting}, 4) is None  # one is loading
    plan.note_loaded("b", 2, 5)
    plan.note_step("b", 5, 14)
    assert plan.plan({"a": QUEUED, "b": waiting}, 14) is None
    plan.note_step("b", 14, 15)
    assert plan.plan({"a": QUEUED, "b": waiting}, 15) == Swap(["b"], "a")


def test_a_drain_ends_when_nobody_waits_any_more():
    plan = residency(10, "a", a=8, b=8)
    plan.note_step("a", 0, 5)
    plan.plan({"a": BUSY, "b": QUEUED}, 5)
    assert (plan.plan({"a": BUSY}, 6), plan.draining) == (None, [])


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_is_all_answered_within_the_bound(seed):
    chance = random.Random(seed)
    sizes = {name: chance.randint(2, 9) for name in "abcd"}
    settings = {"policy": POLICIES[seed % 4], "max_num_seqs": 4, "kv_cache_tokens": 512}
    machine = Machine(**dict.fromkeys(sizes, (CHAT, settings)))
    schedulers, machine.schedulers = machine.schedulers, {}
    plan, loading, requests = Residency(10, sizes, []), None, []
    while machine.now < 30 or any(each.outcome is None for each in requests):
        assert machine.now < 600
        if machine.now < 30:  # "a" is never idle
            crowd = ["a"] * (schedulers["a"].load().requests < 3)
            for name in crowd + chance.choices("bcd", k=chance.random() < 0.03):
                lengths = chance.randint(1, 200), chance.randint(1, 40)
                more = {"n": chance.randint(1, 2), "background": chance.random() < 0.3}
                requests.append(request(len(requests), *lengths, machine.now, **more))
                schedulers[name].add(requests[-1])
        if loading and machine.now >= loading[1]:
            machine.schedulers[loading[0]] = schedulers[loading[0]]
            plan.note_loaded(loading[0], 0.2, machine.now)
            loading = None
        demands = {name: it for name in sizes if (it := demand_of(schedulers[name]))}
        if swap := plan.plan(demands, machine.now):
            for name in swap.unload:
                machine.schedulers.pop(name).drop_cache()
            loading = swap.load, machine.now + 0.2
            assert sum(sizes[name] for name in (*machine.schedulers, swap.load)) <= 10
        for name, scheduler in schedulers.items():
            scheduler.admits = name not in plan.draining
        start = machine.now
        if machine.step():
            plan.note_step(machine.steps[-1][0], start, machine.now)
        else:
            machine.now += 0.05
    assert {each.outcome for each in requests} == {"finished"}
    assert max(ttft(each) for each in requests if not each.background) < 25  # not at the very end
    assert not any(scheduler.memory.pool.held_blocks for scheduler in schedulers.values())
