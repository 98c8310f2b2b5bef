"""A private server with made-up clients, to see what steps take while requests are being served.

A step that is timed alone has every core to itself. One that is served shares them with planning,
detokenising and HTTP, and often begins on a core that was asleep.
"""

import asyncio
import secrets
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from statistics import StatisticsError, linear_regression, median, pstdev
from typing import NamedTuple, Self

from paceline.capacity.loadgen.load import LoadGenerator
from paceline.capacity.loadgen.remote import Remote
from paceline.capacity.workloads.traffic import Traffic, generate
from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.engine.sizing import open_fitted
from paceline.models import Model
from paceline.scheduling import Sample, StepCost, Work
from paceline.server.http.sockets import listen, url_of
from paceline.server.process import Server
from paceline.settings import Settings
from paceline.telemetry.profile import Profile

REHEARSAL_SECONDS = 30.0
_SEATS_PER_CLIENT = 8
_LONGEST_PROMPT, _LONGEST_ANSWER = 200, 40
_MOST_REQUESTS = 300
_SPELL_SECONDS = 1.0  # of steps, over which the machine's speed is taken
_FEWEST_STEPS = 50  # to tell what a step costs from what its rows do


class Served(NamedTuple):
    steps: list[Sample]
    outside_seconds: list[float]  # for each request: what its client waited beyond the engine


class Rehearsal:
    """Use it as a context manager.

    Its engine is a new one, because a server that has just started pays for each page of its cache
    as it is first used. That adds about a tenth to a small model's prompts.
    """

    def __init__(self, model: Model, settings: Settings, cost: StepCost) -> None:
        config, runner = open_fitted(model, settings)
        prompt = min(_LONGEST_PROMPT, config.max_model_len // 2)
        answer = min(_LONGEST_ANSWER, config.max_model_len // 4)
        clients = max(1, config.max_num_seqs // _SEATS_PER_CLIENT)
        alone = cost.seconds(Work(prompt // 2)) + answer / 2 * cost.seconds(Work(0, 1))
        self._traffic = Traffic(
            clients=clients,
            think_time=clients * alone,
            arrivals="bursty",  # so that it is sometimes idle and sometimes crowded
            requests=_MOST_REQUESTS,
            prompt_tokens=f"{1 + prompt // 8}-{prompt}",
            output_tokens=f"{1 + answer // 8}-{answer}",
        )
        self._seeds = count()
        with ExitStack() as stack:
            key, folder = secrets.token_hex(), stack.enter_context(tempfile.TemporaryDirectory())
            # With the user's own data folder it would resume their jobs.
            settings = Settings(api_key=key, data_dir=folder, request_log=False)
            self._engine = Engine(model, settings, config, cost, runner)
            stack.callback(self._engine.close)
            remote = Remote.at(_serve_on_a_thread(self._engine, stack), key)
            self._clients = stack.enter_context(LoadGenerator(remote, generate(self._traffic, 0)))
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, seconds: float = REHEARSAL_SECONDS) -> Served:
        """Send requests for `seconds`."""
        workload = generate(self._traffic, next(self._seeds))
        first, *rest = workload.calls
        began = time.monotonic()
        run = self._clients.run(
            replace(workload, calls=[replace(first, arrival=0.0), *rest]), seconds
        )
        outside = [
            request.latency - sum(filter(None, (request.wait, request.inference, request.paused)))
            for request in (run.requests if run else [])
            if request.latency
        ]
        return Served(self._engine.history.samples(after=began), outside)


def as_served(alone: Profile, served: Served) -> Profile:
    """Correct a profile of steps that were timed alone by those that served requests."""
    cost = alone.cost
    # Planning and waking add the same to any step. Scaling would charge a large batch too much.
    decodes = [(cost.seconds(work), took) for work, took in served.steps if not work.prompt_tokens]
    if len(decodes) >= _FEWEST_STEPS:
        with suppress(StatisticsError):  # they were all alike
            slope, added = linear_regression(*zip(*decodes, strict=True))
            if slope > 0 < added:
                cost = replace(cost, step=cost.step + min(added / slope, min(decodes)[0]))
    cost = cost.matched(served.steps)
    spells, expected, took = [1.0], 0.0, 0.0
    for work, seconds in served.steps:
        expected, took = expected + cost.seconds(work), took + seconds
        if expected >= _SPELL_SECONDS:
            spells.append(min(took / expected, 2))  # beyond that it was asleep, not busy
            expected = took = 0.0
    outside = max(0.0, median(served.outside_seconds or [0.0]))
    return replace(
        alone, cost=cost, request_seconds=round(outside, 6), speed_spread=round(pstdev(spells), 4)
    )


def _serve_on_a_thread(engine: Engine, stack: ExitStack) -> str:
    server, listener = (
        Server(Engines(engine), drain_seconds=0),
        stack.enter_context(listen("127.0.0.1", 0)),
    )
    runner = asyncio.Runner(loop_factory=server.config.get_loop_factory())
    loop, url = runner.get_loop(), url_of(listener)

    def serve() -> None:
        with runner:
            runner.run(server.serve([listener]))

    thread = threading.Thread(target=serve, name="paceline-rehearsal")
    thread.start()
    stack.callback(thread.join)
    stack.callback(loop.call_soon_threadsafe, server.stop)
    return url
