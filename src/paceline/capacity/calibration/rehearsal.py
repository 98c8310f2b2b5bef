"""A private server with made-up clients, to see what steps take while requests are being served.

A step that is timed alone has every core to itself. One that is served shares them with planning,
detokenising and HTTP, and often begins on a core that was asleep.
"""

import asyncio
import secrets
import tempfile
import threading
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from typing import Self

from paceline.capacity.loadgen.load import LoadGenerator
from paceline.capacity.loadgen.remote import Remote
from paceline.capacity.workloads.traffic import Traffic, generate
from paceline.config import EngineConfig
from paceline.engine.engine import Engine
from paceline.models import Model
from paceline.runners import Runner
from paceline.scheduling import Sample, StepCost, Work
from paceline.server.http.sockets import listen, url_of
from paceline.server.process import Server
from paceline.settings import Settings

REHEARSAL_SECONDS = 15.0
_SEATS_PER_CLIENT = 8
_LONGEST_PROMPT, _LONGEST_ANSWER = 200, 40
_MOST_REQUESTS = 300


class Rehearsal:
    """Use it as a context manager. It takes `runner` over, and closes it."""

    def __init__(self, model: Model, config: EngineConfig, runner: Runner, cost: StepCost) -> None:
        prompt = min(_LONGEST_PROMPT, config.max_model_len // 2)
        answer = min(_LONGEST_ANSWER, config.max_model_len // 4)
        clients = max(1, config.max_num_seqs // _SEATS_PER_CLIENT)
        alone = cost.seconds(Work(prompt // 2)) + answer / 2 * cost.seconds(Work(0, 1))
        self._traffic = Traffic(
            clients=clients,
            think_time=clients * alone,  # so that it is sometimes idle and sometimes crowded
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

    def run(self, seconds: float = REHEARSAL_SECONDS) -> list[Sample]:
        """Send requests for `seconds`, and give the steps that served them."""
        workload = generate(self._traffic, next(self._seeds))
        first, *rest = workload.calls
        began = time.monotonic()
        self._clients.run(replace(workload, calls=[replace(first, arrival=0.0), *rest]), seconds)
        return self._engine.history.samples(after=began)


def _serve_on_a_thread(engine: Engine, stack: ExitStack) -> str:
    server, listener = Server(engine, drain_seconds=0), stack.enter_context(listen("127.0.0.1", 0))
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
