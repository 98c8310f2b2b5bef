"""Turns the speed benchmark's runs into medians, ratios and Markdown tables."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.speed.engines import PACELINE

VERSION = 1
_QUIET_CPUS = 0.1

Result = Mapping[str, Any]  # as `speed.measure` returns it


def load(path: Path) -> Result:
    try:
        result = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RuntimeError(f"cannot read {path}: {error}") from None
    if not isinstance(result, dict) or result.get("version") != VERSION or "runs" not in result:
        raise RuntimeError(f"{path} was not saved by this version's --json")
    return result


def medians(result: Result, workload: str) -> dict[str, float]:
    """Tokens per second by engine, Paceline first."""
    return {
        engine: median(run["tokens_per_second"] for run in runs)
        for engine, runs in _runs_by_engine(result, workload).items()
    }


def ratio(result: Result, workload: Mapping[str, Any]) -> tuple[float, str]:
    """Paceline's median over that of the faster peer, or of a side check's baseline; and whose."""
    others = medians(result, workload["name"])
    ours = others.pop(PACELINE)
    if baseline := workload["varies"]:
        others = {baseline: medians(result, baseline)[PACELINE]}
    best = max(others, key=others.__getitem__)
    return ours / others[best], best


def was_quiet(run: Mapping[str, Any]) -> bool:
    return run["others_cpus"] <= _QUIET_CPUS


def describe(result: Result) -> str:
    ceilings = result["ceilings"]
    heading = (
        f"{result['model']} on {result['threads']} threads of {result['cpu']}\n"
        f"{', '.join(result['versions'])}\n"
        f"Ceilings: {ceilings['bytes_per_second'] / 1e9:.1f} GB/s read, "
        f"{ceilings['multiply_adds_per_second'] / 1e9:.0f} G multiply-adds/s"
    )
    tables = [_table(list(rows(result))) for rows in (_speed_rows, _step_rows, _process_rows)]
    return "\n\n".join([heading, *tables, *_warnings(result)])


def _runs_by_engine(result: Result, workload: str) -> dict[str, list[Mapping[str, Any]]]:
    runs: dict[str, list[Mapping[str, Any]]] = {PACELINE: []}
    for run in result["runs"]:
        if run["workload"] == workload:
            runs.setdefault(run["engine"], []).append(run)
    return runs


def _speed_rows(result: Result) -> Iterator[dict[str, str]]:
    for workload in result["workloads"]:
        times, than = ratio(result, workload)
        for engine, runs in _runs_by_engine(result, workload["name"]).items():
            speeds = [run["tokens_per_second"] for run in runs]
            gaps = [run["largest_gap"] for run in runs if run["largest_gap"] is not None]
            yield {
                "workload": workload["name"],
                "engine": engine,
                "tokens/s": f"{median(speeds):.1f}",
                "range (runs)": f"{min(speeds):.1f} to {max(speeds):.1f} ({len(runs)})",
                "ratio": f"{times:.2f}x {than}" if engine == PACELINE else "",
                "of limit": f"{median(speeds) / workload['limit']:.0%}",
                "TTFT ms": f"{median(run['ttft'] for run in runs) * 1000:.0f}",
                "largest gap ms": f"{max(gaps) * 1000:.0f}" if gaps else "",
            }


def _step_rows(result: Result) -> Iterator[dict[str, str]]:
    for workload in result["workloads"]:
        runs = _runs_by_engine(result, workload["name"])[PACELINE]
        seconds = {kind: sum(run["seconds"][kind] for run in runs) for kind in runs[0]["seconds"]}
        in_steps = sum(seconds.values()) - seconds["HTTP"]
        shares = {kind: f"{spent / in_steps:.1%}" for kind, spent in seconds.items()}
        yield {"share of step time": workload["name"], **shares}


def _process_rows(result: Result) -> Iterator[dict[str, str]]:
    chats = _runs_by_engine(result, "chat")
    for process in result["processes"]:
        chat = chats[process["engine"]][0] if "chat" in process["workloads"] else None
        settings = [f"{k}={v}" for k, v in process["settings"].items() if k != "threads"]
        yield {
            "process": process["engine"],
            "settings": " ".join(settings) or "default",
            "ran": "all" if process["engine"] == PACELINE else " ".join(process["workloads"]),
            "launch s": f"{process['launch_seconds']:.1f}",
            "peak MiB, one chat": f"{chat['peak_mib']:.0f}" if chat else "",
            "peak MiB, all": f"{process['peak_mib']:.0f}",
            "idle CPU": f"{process['idle_cpus']:.1%}",
        }


def _warnings(result: Result) -> Iterator[str]:
    runs = [run for run in result["runs"] if run["workload"] != "neighbour"]
    if noisy := [run["others_cpus"] for run in runs if not was_quiet(run)]:
        yield (
            f"The machine was not quiet: in {len(noisy)} of {len(runs)} runs, other processes "
            f"used up to {max(noisy):.1f} CPUs."
        )


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    lines = [list(widths), ["-" * width for width in widths.values()], *(r.values() for r in rows)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths.values()))} |" for line in lines)
