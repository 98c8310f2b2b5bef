"""What a soak has seen, and what must be true of it. Each check gives a figure and any faults."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from benchmarks.soak.exchange import Told
from benchmarks.soak.traffic import PRIVATE_WORD

HEALTH_P99_SECONDS = 0.1
MEMORY_SLACK_BYTES = 3 * 2**20  # the allocator's own rise and fall
_HISTORY_ENTRY_BYTES = 2048
_GAUGES = ("requests_open", "sequences_running", "sequences_waiting", "kv_cache_used_tokens")


@dataclass(frozen=True)
class Reading:
    seconds: float
    resident_bytes: int
    history_entries: int


@dataclass
class Job:
    status: str
    good_rows: int  # it also has one that is broken
    answered: list[Told]  # with the row's id
    refused_rows: int


@dataclass
class Record:
    kinds: tuple[str, ...]
    capacity: float = 0.0
    seconds: float = 0.0
    told: list[Told] = field(default_factory=list)
    warm_up: int = 0  # how many of `told` came before the load
    jobs: list[Job] = field(default_factory=list)
    engine_outcomes: dict[str, str] = field(default_factory=dict)  # by id, from `/run`
    health_seconds: list[float] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)  # the latest, summed over the models
    history_entries: int = 0  # requests, refusals and steps that the server keeps of its past
    log: list[dict[str, Any]] = field(default_factory=list)
    solo: list[tuple[Told, Told]] = field(default_factory=list)  # in the soak, and alone

    @property
    def request_lines(self) -> list[dict[str, Any]]:
        return [line for line in self.log if line["message"] == "request"]

    def counted(self, counter: str) -> Counter[str]:
        """A counter's values, by its one label."""
        values = {name: n for name, n in self.metrics.items() if name.startswith(counter + "{")}
        return +Counter({name.split('"')[1]: int(n) for name, n in values.items()})


Verdict = tuple[str, list[str]]


def load_was_hard(record: Record) -> Verdict:
    """Or the other checks would pass for want of anything to find."""
    told, under_load = record.told, record.told[record.warm_up :]
    seen = {
        "answered": sum(each.answer is not None for each in told),
        "refused with 429": sum(each.status == 429 for each in told),
        "left early": sum(each.left for each in told),
        "mistakes named": sum(each.ask.kind == "mistake" and each.status != 429 for each in told),
        "job rows answered": sum(len(job.answered) for job in record.jobs),
        "preemptions": int(record.metrics["preemptions_total"]),
        "aborts": record.counted("requests_total")["aborted"],
        "draft tokens verified": sum(each.drafted_tokens for each in under_load),
        "draft tokens accepted": sum(each.accepted_tokens for each in under_load),
    }
    absent = [name for name, count in seen.items() if not count]
    absent += {*record.kinds} - {each.ask.kind for each in record.told if each.answer}
    figure = ", ".join(f"{count:,} {name}" for name, count in seen.items())
    return figure, [f"none of: {name}" for name in absent]


def no_server_error(record: Record) -> Verdict:
    faults = [
        f"{_name(each)} got {each.status}" for each in record.told if (each.status or 0) >= 500
    ]
    for line in record.log:
        failed = line.get("status", 0) >= 500 or line.get("outcome") == "failed"
        if failed or line["level"] not in ("info", "warning") or PRIVATE_WORD in str(line):
            faults.append(f"the log has {line}")
    return f"{len(record.told):,} requests, {len(record.log):,} lines of log", faults


def each_ends_once(record: Record) -> Verdict:
    faults = [f"{_name(each)}: {each.problem}" for each in record.told if each.problem]
    faults += [*_clients_and_log(record), *_log_and_engine(record), *_job_rows(record)]
    for counter, endings in (
        ("requests_total", Counter(record.engine_outcomes.values())),
        ("refusals_total", Counter(map(str, _refusals(record)))),
    ):
        if record.counted(counter) != endings:
            faults.append(f"{counter} has {record.counted(counter)}, but there were {endings}")
    counts = record.counted("requests_total")
    refused = record.counted("refusals_total").total()
    figure = (
        f"{counts['completed']:,} completed, {counts['aborted']:,} aborted, {refused:,} refused"
    )
    return figure, faults


def _clients_and_log(record: Record) -> Iterator[str]:
    """Each request has one line, which says what its client was told."""
    ids = Counter(line["id"] for line in record.request_lines)
    yield from (f"{id} is logged {count} times" for id, count in ids.items() if count > 1)
    lines = {line["id"]: line for line in record.request_lines}
    unnamed: Counter[str] = Counter()  # by path: those that left before they had learnt an id
    for told in record.told:
        if told.id is None:
            unnamed[told.ask.path] += told.ask.leaves != "in headers"
        elif (line := lines.pop(told.id, None)) is None:
            yield f"{_name(told)} is not in the log"
        elif line["status"] != told.status or (
            not told.left and line.get("outcome") != ("completed" if told.answer else None)
        ):
            yield f"{_name(told)} got {told.status}, but is logged as {line}"
    if (rest := Counter(line["path"] for line in lines.values())) != +unnamed:
        yield f"clients left early on {+unnamed}, but the log's other lines are for {rest}"


def _log_and_engine(record: Record) -> Iterator[str]:
    """The engine ended each accepted request as the log says, and nothing else but job rows."""
    outcomes = dict(record.engine_outcomes)
    for line in record.request_lines:
        # A new question is first asked of a blank text, and its client may leave even then.
        of_prior = outcomes.pop(f"{line['id']}-prior", None)
        stand_in = of_prior if line.get("outcome") == "aborted" else None
        pair = line.get("outcome"), outcomes.pop(line["id"], stand_in)
        # An answer can finish in the very step during which its client leaves.
        if pair[0] != pair[1] and pair != ("aborted", "completed"):
            yield f"{line['id']} is {pair[0]} in the log, but {pair[1]} in the engine"
    for id in list(outcomes):
        outcomes.pop(f"{id}-prior", None)  # a job's row may have one too
    least = sum(len(job.answered) for job in record.jobs)
    most = sum(job.good_rows for job in record.jobs)  # a cancelled job withdraws some
    completed = sum(outcome == "completed" for outcome in outcomes.values())
    if not least <= completed <= len(outcomes) <= most:
        yield f"jobs had {least} to {most} rows, but the engine ended {Counter(outcomes.values())}"


def _job_rows(record: Record) -> Iterator[str]:
    for job in record.jobs:
        ids = [told.id for told in job.answered]
        whole = job.status == "completed" and (len(ids), job.refused_rows) == (job.good_rows, 1)
        if len(set(ids)) < len(ids) or not (whole or job.status == "cancelled"):
            yield f"a job is {job.status}, with rows {ids} answered and {job.refused_rows} refused"


def _refusals(record: Record) -> list[int]:
    unserved = (line["status"] for line in record.request_lines if "outcome" not in line)
    return [status for status in unserved if status not in (200, 404)]


def same_as_alone(record: Record) -> Verdict:
    differ = [told for told, alone in record.solo if not told.answer or told.answer != alone.answer]
    preempted = sum(told.preemptions > 0 for told, _ in record.solo)
    drafted = sum(told.drafted_tokens > 0 for told, _ in record.solo)
    figure = f"{len(record.solo) - len(differ)} of {len(record.solo)}"
    figure += f" ({preempted} were preempted, and {drafted} had drafts)"
    faults = [f"{_name(told)} differs; it asked {told.ask.body!r:.300}" for told in differ]
    return figure, faults if record.solo else ["no answer was compared"]


def health_is_quick(record: Record) -> Verdict:
    times = sorted(record.health_seconds)
    p50, p99, most = (1000 * times[int(share * (len(times) - 1))] for share in (0.5, 0.99, 1))
    figure = f"p50 {p50:.1f} ms, p99 {p99:.1f} ms, most {most:.0f} ms, of {len(times):,}"
    limit = 1000 * HEALTH_P99_SECONDS
    return figure, [] if p99 < limit else [f"p99 is not under {limit:.0f} ms"]


def memory_is_flat(record: Record) -> Verdict:
    """From the sixth tenth of the load to its last, only the history may grow, until it is full."""
    readings, tenth = record.readings, max(1, len(record.readings) // 10)
    early, late = readings[len(readings) // 2 :][:tenth], readings[-tenth:]
    before, after = (median(each.resident_bytes for each in part) for part in (early, late))
    gained = record.history_entries - early[0].history_entries
    allowed = MEMORY_SLACK_BYTES + gained * _HISTORY_ENTRY_BYTES
    figure = (
        f"{before / 2**20:.1f} MiB at {early[0].seconds:.0f} s, {after / 2**20:.1f} MiB at the "
        f"end, while the history gained {gained:,} entries"
    )
    grew = after - before > allowed
    return figure, [f"it grew by more than {allowed / 2**20:.1f} MiB"] if grew else []


def every_block_is_free(record: Record) -> Verdict:
    faults = [f"{gauge} is {record.metrics[gauge]:g}" for gauge in _GAUGES if record.metrics[gauge]]
    if not any(told.answer for told in record.told if told.ask.kind == "whole cache"):
        faults.append("a request that needs the whole cache was not answered")
    held, room = (record.metrics[name] for name in ("kv_cache_used_tokens", "kv_cache_tokens"))
    return f"{held:g} of {room:g} tokens held", faults


CHECKS: dict[str, Callable[[Record], Verdict]] = {
    "The load was hard": load_was_hard,
    "No 500": no_server_error,
    "Every request ends once": each_ends_once,
    "Answers equal solo runs": same_as_alone,
    "/health is quick": health_is_quick,
    "Memory is flat": memory_is_flat,
    "Every block is free": every_block_is_free,
}


def _name(told: Told) -> str:
    return f"{told.id or 'a request'} ({told.ask.kind}, {told.ask.path})"
