"""Paceline against llama.cpp's server and other peers, interleaved on this machine.

The first run compiles llama.cpp and converts the model. Run it on an otherwise idle machine.
"""

import argparse
import json
import platform
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.harness.prompts import Prompts
from benchmarks.speed import ceilings, contenders, runs, spec_bench
from benchmarks.speed.peers import llama_cpp
from benchmarks.speed.reports import chart, figures, tables
from benchmarks.speed.workloads import Workload, suite
from paceline.errors import PacelineError
from paceline.machine import granted_cpus
from paceline.models import Model, load_model

_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def measure(options: argparse.Namespace) -> figures.Result:
    model = load_model(options.model)
    workloads, prompts = _workloads(options, model), Prompts(model)
    sittings = [
        runs.random_turns([w for w in workloads if main.name in (w.name, w.varies)], prompts)
        for main in workloads
        if not main.varies
    ]
    if options.spec_bench:
        questions = spec_bench.sample(options.spec_bench, options.questions)
        sittings.append(spec_bench.turns(questions, options.answer_tokens, model))
    lineup = list(contenders.from_options(options, model))
    if len({contender.name for contender in lineup}) < len(lineup):
        raise RuntimeError("two engines have the same name")

    ceiling = ceilings.measure(granted_cpus())
    rates = (ceiling.bytes_per_second, ceiling.multiply_adds_per_second)
    result = {
        "version": figures.VERSION,
        "model": model.name,
        "cpu": _cpu_name(),
        "threads": granted_cpus(),
        "ceilings": dict(zip(("bytes_per_second", "multiply_adds_per_second"), rates, strict=True)),
        "limits": {k: v for w in workloads for k, v in w.limits(model.description, *rates).items()},
        "processes": [],
        "turns": [],
        "failures": [],
    }
    for turns in sittings:
        try:
            runs.interleave(lineup, turns, None if options.random_weights else model, result)
        finally:  # also after Ctrl-C
            if options.json:
                options.json.write_text(json.dumps(result, indent=1))
    return result


def _workloads(options: argparse.Namespace, model: Model) -> list[Workload]:
    offered = suite(model.description)
    counts = dict(options.workloads or ([] if options.spec_bench else dict.fromkeys(offered)))
    if unknown := counts.keys() - offered.keys():
        raise RuntimeError(f"there is no workload {min(unknown)}; there are {', '.join(offered)}")
    for name, count in list(counts.items()):
        if baseline := offered[name].varies:  # a side check needs it
            counts.setdefault(baseline, count)
    return [
        replace(w, runs=counts[name] or w.runs) for name, w in offered.items() if name in counts
    ]


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", info.read_text()) if info.exists() else []
    return names[0] if names else platform.machine()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _name_and_runs(text: str) -> tuple[str, int | None]:
    name, colon, count = text.partition(":")
    return name, _count(count) if colon else None


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--model", default=_DEFAULT_MODEL, help=f"an id or a folder (default: {_DEFAULT_MODEL})")
    add("--random-weights", action="store_true", help="do not ask the engines to copy a list")
    add(
        "--workloads",
        type=_name_and_runs,
        nargs="+",
        metavar="NAME[:RUNS]",
        help="of chat, sampling, solo, neighbour, prefill, long and deep (default: all, or none "
        "with --spec-bench; 9 runs of the short ones, and 3 of the others)",
    )
    add("--spec-bench", type=Path, metavar="FILE", help="time decoding on its question.jsonl")
    add("--questions", type=_count, default=5, help="from each of its categories (default: 5)")
    add("--answer-tokens", type=_count, default=1024, help="where to cut one (default: 1024)")
    add("--json", type=Path, metavar="FILE", help="save every run")
    add("--chart", type=Path, metavar="FILE", help="draw the medians as SVG")
    add("--show", type=Path, nargs="+", metavar="FILE", help="report saved runs; measure nothing")
    contenders.add_options(parser)
    llama_cpp.add_options(parser)
    options = parser.parse_args(arguments)
    for path in (options.json, options.chart):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent} to save {path.name} in")
    return options


def main() -> None:
    options = parse_options()
    results = list(map(figures.load, options.show)) if options.show else [measure(options)]
    print(*map(tables.describe, results), tables.against_peers(results), sep="\n\n")
    if options.chart:
        options.chart.write_text(chart.draw(results))
    if any(result["failures"] for result in results):
        raise RuntimeError("an engine failed, so its figures are missing")


if __name__ == "__main__":
    try:
        main()
    except (PacelineError, RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(f"speed: {error}")
