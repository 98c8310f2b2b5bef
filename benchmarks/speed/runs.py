"""Gives each engine the same prompts in turn, and records what it did with them."""

import hashlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks.harness import server
from benchmarks.harness.prompts import Prompts
from benchmarks.speed.engines import Contender, Engine
from benchmarks.speed.workloads import Workload
from paceline.models import Model

_SETTLE_SECONDS = 0.3  # an engine's threads spin for a moment after their work ends
_IDLE_SECONDS = 3


@dataclass(frozen=True)
class Turn:
    """What every engine does before any goes on."""

    workload: Workload
    run: int  # the turns of one run are added up to one speed
    prompts: Sequence[list[int]]
    category: str | None = None


def random_turns(workloads: Sequence[Workload], prompts: Prompts) -> list[Turn]:
    """A workload and its side checks take turns as well."""
    return [
        Turn(w, run, [prompts.fresh(w.prompt_tokens) for _ in range(w.requests)])
        for run in range(max(w.runs for w in workloads))
        for w in workloads
        if run < w.runs
    ]


def interleave(
    contenders: Sequence[Contender], turns: Sequence[Turn], checked: Model | None, result: Any
) -> None:
    """Adds one workload's runs to `result`. An engine that fails is named there and drops out, so
    that the others' minutes are not lost. The first workload also gives launch and memory."""
    first_workload = not result["processes"]
    lineup: dict[Contender, Engine] = {}

    @contextmanager
    def or_drop(contender: Contender) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError, psutil.Error) as error:
            lineup.pop(contender, None)
            result["failures"].append(f"{contender.name}, {turns[0].workload.name}: {error}")
            print(result["failures"][-1], file=sys.stderr)

    with ExitStack() as stack:
        for contender in contenders:
            with or_drop(contender):
                lineup[contender] = stack.enter_context(contender.start(turns[0].workload))
                if checked:
                    lineup[contender].check(checked)
        for index, turn in enumerate(turns):
            order = [
                contender for contender in lineup if contender.ours or not turn.workload.varies
            ]
            first = index % max(len(order), 1)  # nobody always goes first
            for contender in order[first:] + order[:first]:
                with or_drop(contender):
                    result["turns"].append(run(lineup[contender], turn) | {"ours": contender.ours})
        if first_workload:
            result["processes"] = _describe_processes(list(lineup.values()))


def run(engine: Engine, turn: Turn) -> dict[str, Any]:
    def others_cpu_seconds() -> float:
        machine = psutil.cpu_times()
        busy = machine.user + machine.nice + machine.system + getattr(machine, "steal", 0)
        return busy - engine.cpu_seconds() - time.process_time()

    workload, spent_before = turn.workload, engine.seconds_so_far()
    with _busy_neighbour() if workload.neighbour else nullcontext():
        time.sleep(_SETTLE_SECONDS)
        began, others_before = time.perf_counter(), others_cpu_seconds()
        replies = engine.run(workload, turn.prompts)
        others_cpus = (others_cpu_seconds() - others_before) / (time.perf_counter() - began)
    figures = workload.figures(replies)
    tokens, seconds = figures[workload.name]
    label = turn.category or workload.name
    print(f"  {label:12}{engine.name:26}{tokens:6} tokens in {seconds:6.2f} s", file=sys.stderr)
    return {
        "workload": workload.name,
        "varies": workload.varies,
        "category": turn.category,
        "run": turn.run,
        "engine": engine.name,
        "figures": figures,
        "answer": hashlib.sha256(repr([reply.text for reply in replies]).encode()).hexdigest()[:16],
        "ttft": statistics.median(reply.ttft for reply in replies),
        "largest_gap": max((gap for reply in replies for gap in reply.gaps), default=0),
        "peak_mib": engine.peak_mib(),
        "others_cpus": 0 if workload.neighbour else max(others_cpus, 0),
        "seconds": {kind: s - spent_before[kind] for kind, s in engine.seconds_so_far().items()},
    }


@contextmanager
def _busy_neighbour() -> Iterator[None]:
    # It watches its parent, so that it cannot outlive a benchmark that is killed.
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"
    process = subprocess.Popen([sys.executable, "-c", spin])
    try:
        yield
    finally:
        server.stop(process)


def _describe_processes(engines: Sequence[Engine]) -> list[dict[str, Any]]:
    time.sleep(_SETTLE_SECONDS)
    before = [engine.cpu_seconds() for engine in engines]
    time.sleep(_IDLE_SECONDS)
    return [
        {
            "engine": engine.name,
            "settings": engine.settings,
            "launch_seconds": engine.launch_seconds,
            "idle_cpus": (engine.cpu_seconds() - used) / _IDLE_SECONDS,
        }
        for engine, used in zip(engines, before, strict=True)
    ]
