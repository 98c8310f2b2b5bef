"""Paceline against llama.cpp and OpenVINO GenAI, interleaved on this machine.

The first run installs the peers, converts the model and finds OpenVINO's best settings. All of
that is kept under --home. Run it on an otherwise idle machine.
"""

import argparse
import json
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import server
from benchmarks.harness.prompts import Prompts
from benchmarks.speed import ceilings
from benchmarks.speed import chart as speed_chart
from benchmarks.speed import report as speed_report
from benchmarks.speed.engines import Engine, start_paceline, start_peer
from benchmarks.speed.peers import install
from benchmarks.speed.workloads import SUITES, Workload
from paceline.errors import PacelineError
from paceline.machine import granted_cpus
from paceline.models import Model, load_model

_SETTLE_SECONDS = 0.3  # an engine's threads spin for a moment after their work ends
_IDLE_SECONDS = 3
_OPENVINO_SETTINGS = [
    {"batch_tokens": batch_tokens, "cache_type": cache_type}
    for batch_tokens in (256, 2048)
    for cache_type in ("u8", "f16")
]

Lineups = dict[str, list[Engine]]  # by workload: who runs it


def measure(size: str, workloads: Sequence[Workload], rounds: int, home: Path) -> dict[str, Any]:
    """Run every workload on each of its engines in turn, `rounds` times over."""
    model, threads = load_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct"), granted_cpus()
    prompts = Prompts(model)
    with ExitStack() as stack:
        peers, versions = _start_peers(stack, model, threads, workloads, home)
        paceline = stack.enter_context(start_paceline(model))
        paceline.check(model)
        lineups = {w.name: [paceline, *peers.get(w.name, [])] for w in workloads}
        time.sleep(_SETTLE_SECONDS)
        ceiling = ceilings.measure(threads)
        rates = (ceiling.bytes_per_second, ceiling.multiply_adds_per_second)
        runs = []
        for round_ in range(rounds):
            for workload in workloads:
                lineup = lineups[workload.name]
                for repeat in range(workload.repeats):
                    batch = _batch(workload, prompts)
                    first = (round_ + repeat) % len(lineup)  # nobody always goes first
                    runs += [_run(e, workload, batch) for e in lineup[first:] + lineup[:first]]
        processes = _describe_processes(lineups)
    return {
        "version": speed_report.VERSION,
        "model": model.name,
        "cpu": _cpu_name(),
        "threads": threads,
        "versions": [f"paceline {version('paceline')}", *versions],
        "ceilings": dict(zip(("bytes_per_second", "multiply_adds_per_second"), rates, strict=True)),
        "workloads": [asdict(w) | {"limit": w.limit(model.description, *rates)} for w in workloads],
        "processes": processes,
        "runs": runs,
    }


def _start_peers(
    stack: ExitStack, model: Model, threads: int, workloads: Sequence[Workload], home: Path
) -> tuple[Lineups, list[str]]:
    """One process for each setting that is the best at some workload, and the peers' versions."""
    compared = [workload for workload in workloads if not workload.varies]
    entries = []
    openvino = install.openvino(home, model)
    # llama.cpp is the faster peer only for one client's decode, and takes long over the rest.
    if solo := [workload for workload in compared if workload.counts == "decode"]:
        settings = {"threads": threads, "cache_tokens": _cache_tokens(solo)}
        entries.append((install.llama_cpp(home, model), settings, solo))
    best = _tune_openvino(openvino, model, threads, compared, home / "tuning.json")
    for choice in _OPENVINO_SETTINGS:
        if won := [workload for workload in compared if best[workload.name] == choice]:
            settings = {"threads": threads, "cache_tokens": _cache_tokens(won), **choice}
            entries.append((openvino, settings, won))

    lineups: Lineups = {}
    for peer, settings, its_workloads in entries:
        engine = stack.enter_context(start_peer(peer, settings, model))
        engine.check(model)
        for workload in its_workloads:
            lineups.setdefault(workload.name, []).append(engine)
    return lineups, sorted({peer.version for peer, _, _ in entries})


def _tune_openvino(
    peer: install.Peer, model: Model, threads: int, workloads: Sequence[Workload], path: Path
) -> dict[str, Mapping[str, Any]]:
    """Each workload's fastest setting. Trials are saved at `path`, and only new ones are run."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    speeds = dict(saved)

    def key(workload: Workload, choice: Mapping[str, Any]) -> str:
        load = f"{workload.requests} x {workload.prompt_tokens} + {workload.output_tokens}"
        return f"{peer.version}, {model.name}, {threads} threads, {workload.name} {load}, {choice}"

    def choices(workload: Workload) -> Sequence[Mapping[str, Any]]:
        fits_any_budget = workload.clients * workload.prompt_tokens <= 256
        return _OPENVINO_SETTINGS[:2] if fits_any_budget else _OPENVINO_SETTINGS

    prompts = Prompts(model, seed=1)
    for choice in _OPENVINO_SETTINGS:
        untried = [w for w in workloads if choice in choices(w) and key(w, choice) not in speeds]
        if not untried:
            continue
        print(f"Trying {peer.name} with {choice}", file=sys.stderr)
        settings = {"threads": threads, "cache_tokens": _cache_tokens(untried), **choice}
        with start_peer(peer, settings, model) as engine:
            engine.check(model)
            for w in untried:
                runs = [_run(engine, w, _batch(w, prompts)) for _ in range(w.repeats)]
                speeds[key(w, choice)] = max(run["tokens_per_second"] for run in runs)
                if all(map(speed_report.was_quiet, runs)):  # or noise could weaken it for good
                    saved[key(w, choice)] = speeds[key(w, choice)]
                    path.write_text(json.dumps(saved, indent=1))
    return {w.name: max(choices(w), key=lambda c, w=w: speeds[key(w, c)]) for w in workloads}


def _cache_tokens(workloads: Sequence[Workload]) -> int:
    """Room for the largest of `workloads` and to spare, so that a peer never has to preempt."""
    return max(w.clients * (w.prompt_tokens + w.output_tokens + 64) for w in workloads) + 512


def _batch(workload: Workload, prompts: Prompts) -> list[list[int]]:
    return [prompts.fresh(workload.prompt_tokens) for _ in range(workload.requests)]


def _run(engine: Engine, workload: Workload, batch: Sequence[list[int]]) -> dict[str, Any]:
    def others_cpu_seconds() -> float:
        machine = psutil.cpu_times()
        busy = machine.user + machine.nice + machine.system + getattr(machine, "steal", 0)
        return busy - engine.cpu_seconds() - time.process_time()

    spent_before = engine.seconds_so_far()
    with _busy_neighbour() if workload.neighbour else nullcontext():
        time.sleep(_SETTLE_SECONDS)
        began, others_before = time.perf_counter(), others_cpu_seconds()
        replies = engine.run(workload, batch)
        others_cpus = (others_cpu_seconds() - others_before) / (time.perf_counter() - began)
    speed = workload.tokens_per_second(replies)
    print(f"  {workload.name:10}{engine.name:10}{speed:8.1f} tokens/s", file=sys.stderr)
    return {
        "workload": workload.name,
        "engine": engine.name,
        "tokens_per_second": speed,
        "ttft": statistics.median(reply.ttft for reply in replies),
        "largest_gap": max((gap for reply in replies for gap in reply.gaps), default=None),
        "peak_mib": engine.peak_mib(),
        "others_cpus": max(others_cpus, 0),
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


def _describe_processes(lineups: Lineups) -> list[dict[str, Any]]:
    engines = list({e.process.pid: e for lineup in lineups.values() for e in lineup}.values())
    time.sleep(_SETTLE_SECONDS)
    before = [engine.cpu_seconds() for engine in engines]
    time.sleep(_IDLE_SECONDS)
    return [
        {
            "engine": engine.name,
            "settings": engine.settings,
            "workloads": [name for name, lineup in lineups.items() if engine in lineup],
            "launch_seconds": engine.launch_seconds,
            "peak_mib": engine.peak_mib(),
            "idle_cpus": (engine.cpu_seconds() - used) / _IDLE_SECONDS,
        }
        for engine, used in zip(engines, before, strict=True)
    ]


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.machine()


def _parse_options() -> tuple[argparse.Namespace, list[Workload]]:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--model", choices=SUITES, default="135M", help="the size of SmolLM2 (default: 135M)")
    offered = "; ".join(f"{size}: {' '.join(w.name for w in s)}" for size, s in SUITES.items())
    add("--workloads", nargs="+", metavar="NAME", help=f"default: all ({offered})")
    add("--rounds", type=int, default=3, help="default: 3")
    home = "~/.cache/paceline-bench"
    add("--home", type=Path, default=home, help=f"where the peers are kept (default: {home})")
    add("--json", type=Path, metavar="FILE", help="save every run")
    add("--chart", type=Path, metavar="FILE", help="draw the medians as SVG")
    add("--show", type=Path, nargs="+", metavar="FILE", help="report saved runs; measure nothing")
    options = parser.parse_args()

    suite = {workload.name: workload for workload in SUITES[options.model]}
    names = set(options.workloads or suite)
    if unknown := names - suite.keys():
        parser.error(f"{options.model} has no workload {min(unknown)}; it has {', '.join(suite)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for path in (options.json, options.chart):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent} to save {path.name} in")
    names |= {suite[name].varies for name in names}  # a side check needs its baseline
    return options, [workload for workload in suite.values() if workload.name in names]


def main() -> None:
    options, workloads = _parse_options()
    if options.show:
        results = [speed_report.load(path) for path in options.show]
    else:
        home = options.home.expanduser().resolve()
        results = [measure(options.model, workloads, options.rounds, home)]
        if options.json:
            options.json.write_text(json.dumps(results[0], indent=1))
    print("\n\n".join(map(speed_report.describe, results)))
    if options.chart:
        options.chart.write_text(speed_chart.draw(results))


if __name__ == "__main__":
    try:
        main()
    except (PacelineError, RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(f"speed: {error}")
