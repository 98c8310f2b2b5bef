"""The speed benchmark's results as Markdown tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.speed.reports.figures import (
    Entry,
    Result,
    by_figure,
    fastest,
    rate,
    shown,
    was_quiet,
)

Rows = Iterator[dict[str, str]]


def against_peers(results: Sequence[Result]) -> str:
    """The table of docs/speed.md. A like peer has as many bits, and drafts only if we do."""
    rows = []
    for result in results:
        for figure, entries in shown(by_figure(result)).items():
            peers = [entry for entry in entries if not entry.ours]
            for ours in (entry for entry in entries if entry.ours):
                like = [p for p in peers if p.bits == ours.bits and p.drafts <= ours.drafts]
                rows.append(
                    {
                        "Model": Path(result["model"]).name,
                        "Workload": figure,
                        "Runs": str(len(ours.speeds)),
                        "Weights": ours.engine.partition(" ")[2],
                        "Paceline": rate(ours.speed),
                        "Fastest like peer": _versus(ours, fastest(like)),
                        "Fastest peer": _versus(ours, fastest(peers)),
                    }
                )
    return _table(rows)


def describe(result: Result) -> str:
    ceilings = result["ceilings"]
    heading = (
        f"{result['model']} on {result['threads']} threads of {result['cpu']}\n"
        f"Ceilings: {ceilings['bytes_per_second'] / 1e9:.1f} GB/s read, "
        f"{ceilings['multiply_adds_per_second'] / 1e9:.0f} G multiply-adds/s"
    )
    tables = [_table(rows(result)) for rows in (_speeds, _categories, _step_shares, _processes)]
    commands = "\n".join(f"{p['engine']}: {p['settings']}" for p in result["processes"])
    return "\n\n".join(filter(None, [heading, *tables, commands, *_warnings(result)]))


def _versus(ours: Entry, other: Entry | None) -> str:
    if not other:
        return ""
    return f"**{ours.speed / other.speed:.2f}x** {other.engine} ({rate(other.speed)})"


def _named(entries: Iterable[Entry], engine: str) -> Entry | None:
    return next((entry for entry in entries if entry.engine == engine), None)


def _with_ratio(entry: Entry, baseline: Entry | None) -> str:
    ratio = f" ({entry.speed / baseline.speed:.2f}x)" if baseline and baseline.speed else ""
    return rate(entry.speed) + ratio


def _speeds(result: Result) -> Rows:
    """A side check is compared with its workload, and drafts with the same engine without."""
    everything = by_figure(result)
    for figure, entries in everything.items():
        for entry in entries:
            baseline = _named(entries, entry.without_drafts) if entry.drafts else None
            if varied := entry.turns[0]["varies"]:
                baseline = _named(everything.get(varied, []), entry.engine)
            speeds, limit = entry.speeds, result["limits"].get(figure)
            has_limit = limit and entry.bits == "8" and not entry.drafts
            yield {
                "workload": figure,
                "engine": entry.engine,
                "tokens/s": _with_ratio(entry, baseline),
                "range (runs)": f"{rate(min(speeds))} to {rate(max(speeds))} ({len(speeds)})",
                "of limit": f"{entry.speed / limit:.0%}" if has_limit else "",
                "TTFT ms": f"{median(turn['ttft'] for turn in entry.turns) * 1000:.0f}",
                "largest gap ms": f"{max(turn['largest_gap'] for turn in entry.turns) * 1000:.0f}",
            }


def _categories(result: Result) -> Rows:
    def within(entry: Entry | None, category: str) -> Entry | None:
        turns = [t for t in entry.turns if category in ("all", t["category"])] if entry else []
        return replace(entry, turns=turns) if turns else None

    categories = dict.fromkeys(turn["category"] for turn in result["turns"] if turn["category"])
    for entries in by_figure(result).values():
        plain_peer = fastest(entry for entry in entries if not entry.ours and not entry.drafts)
        for entry in (entry for entry in entries if entry.turns[0]["category"]):
            baseline = _named(entries, entry.without_drafts) if entry.drafts else None
            row = {"Engine": entry.engine}
            for category in ("all", *categories):
                part = within(entry, category)
                row[category.title()] = (
                    _with_ratio(part, within(baseline, category)) if part else ""
                )
            row["Tokens"] = str(sum(turn["figures"][entry.figure][0] for turn in entry.turns))
            row["Answers unchanged"] = _unchanged(entry, baseline) if baseline else ""
            row["Fastest peer without drafts"] = _versus(entry, plain_peer) if entry.ours else ""
            yield row


def _unchanged(entry: Entry, baseline: Entry) -> str:
    pairs = list(zip(entry.turns, baseline.turns, strict=False))  # one may have dropped out
    return f"{sum(a['answer'] == b['answer'] for a, b in pairs)} of {len(pairs)}"


def _step_shares(result: Result) -> Rows:
    for figure, entries in by_figure(result).items():
        for entry in entries:
            if entry.ours and figure == entry.turns[0]["workload"]:
                kinds = entry.turns[0]["seconds"]
                seconds = {k: sum(turn["seconds"][k] for turn in entry.turns) for k in kinds}
                in_steps = sum(seconds.values()) - seconds["HTTP"]
                shares = {kind: f"{spent / in_steps:.1%}" for kind, spent in seconds.items()}
                yield {"share of step time": figure, "engine": entry.engine, **shares}


def _processes(result: Result) -> Rows:
    for process in result["processes"]:
        first = next(turn for turn in result["turns"] if turn["engine"] == process["engine"])
        yield {
            "process": process["engine"],
            "launch s": f"{process['launch_seconds']:.1f}",
            "peak MiB": f"{first['peak_mib']:.0f} after one {first['workload']}",
            "idle CPU": f"{process['idle_cpus']:.1%}",
        }


def _warnings(result: Result) -> Iterator[str]:
    yield from (f"Failed: {failure}" for failure in result["failures"])
    if noisy := [turn["others_cpus"] for turn in result["turns"] if not was_quiet(turn)]:
        yield (
            f"The machine was not quiet: in {len(noisy)} of {len(result['turns'])} turns, other "
            f"processes used up to {max(noisy):.1f} CPUs."
        )


def _table(rows: Iterable[Mapping[str, str]]) -> str:
    if not (rows := list(rows)):
        return ""
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
