import contextlib
import time
from queue import SimpleQueue

import pytest

from paceline.engine.inputs.params import SamplingParams
from paceline.engine.inputs.submission import Submission
from paceline.engine.launch import launch
from paceline.engine.outputs import Completion, Delta
from paceline.errors import Aborted
from paceline.settings import Settings
from tests.serving import Gate


@pytest.fixture
def start(tiny_model):
    """Gives an engine that is held in a step, so that what is submitted next arrives together."""
    with contextlib.ExitStack() as stack:

        def start(**settings):
            engine = launch(tiny_model(), Settings(**settings))
            gate = engine._loop.runner = Gate(engine._loop.runner)
            stack.callback(engine.close)
            stack.callback(gate.allow)
            gate.hold()
            engine.submit(submission("opener", 1), lambda report: None)
            gate.wait_until_held()
            return engine, gate

        yield start


def submission(name, max_tokens):
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
    return Submission(name, [5, 6], params, time.monotonic(), stream=True)


def kinds(report):
    return [(name, type(event)) for name, event in report]


def test_each_listener_gets_one_report_a_step_with_only_its_own_requests(start):
    engine, gate = start(policy="continuous")
    ours, theirs = SimpleQueue(), SimpleQueue()
    for name, reports in (("a", ours), ("b", ours), ("c", theirs)):
        engine.submit(submission(name, 2), reports.put)
    gate.allow()
    assert kinds(ours.get()) == [("a", Delta), ("b", Delta)]
    assert kinds(ours.get()) == [("a", Delta), ("a", Completion), ("b", Delta), ("b", Completion)]
    assert kinds(theirs.get() + theirs.get()) == [("c", Delta), ("c", Delta), ("c", Completion)]


def test_an_abort_releases_the_finished_part_of_a_static_batch(start):
    engine, gate = start(policy="static")
    short, long = SimpleQueue(), SimpleQueue()
    engine.submit(submission("short", 1), short.put)
    engine.submit(submission("long", 100), long.put)
    gate.allow(3)
    gate.wait_until_held()
    assert short.empty()
    for _ in range(2):
        engine.abort("long", Aborted("gone"))
    gate.allow()
    (_, last), (_, completion) = short.get()
    assert (last.finish_reason, last.timing) == ("length", completion.timing)
    engine.close()
    events = [event for _ in range(long.qsize()) for _, event in long.get()]
    assert list(map(type, events)) == [Delta, Delta, Delta, Aborted]


def test_the_time_of_real_steps_refines_the_cost(start):
    engine, gate = start()
    run, before = gate.run, engine.cost
    gate.run = lambda step: time.sleep(5 * before.seconds(step.work)) or run(step)
    reports = SimpleQueue()
    engine.submit(submission("slow", 30), reports.put)
    gate.allow()
    while not isinstance(reports.get()[-1][1], Completion):
        pass
    assert engine._loop.expected_seconds() > 1.2 * before.seconds(engine._loop._work)
