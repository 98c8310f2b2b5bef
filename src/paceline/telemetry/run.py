"""A run: what happened to each request, its summary, and the file that holds them.

Times are seconds. A run never holds the text of a prompt or an answer. The file is public, so a
field may be added, with a default for older files, but never renamed or given a new meaning.
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from paceline import textfiles
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS
from paceline.disk import replacing
from paceline.errors import PacelineError
from paceline.records import Absence, Limit, NoRoom

VERSION = 1

ServiceTier = Literal["default", "flex"]
Cause = Literal[
    "seats",
    "memory",
    "compute",
    "admission",
    "interruptions",
    "contention",
    "other_models",
    "loading",
    "failures",
    "unknown",
]

_LIMITED_TIMES = {
    "ttft": "first_output",
    "gap": "max_gap",
    "mean_gap": "mean_gap",
    "latency": "latency",
}

Prefix = tuple[tuple[int, int], ...]
"""The (part, tokens) pairs that a prompt starts with. Prompts share the parts that both name."""


@dataclass(frozen=True, kw_only=True)
class RequestRecord:
    """One request. Its times run from its arrival, and are None for what it did not reach."""

    id: str
    arrival: float
    prompt_tokens: int
    output_tokens: int
    wait: float | None = None
    ttft: float | None = None
    latency: float | None = None
    inference: float | None = None  # in steps
    paused: float | None = None  # left out of steps after its first, preemption included
    other_models: float = 0.0  # of `wait` and `paused`: in the steps of the server's other models
    loading: float = 0.0  # of those too: while its own model was not in memory
    mean_gap: float | None = None
    max_gap: float | None = None
    failure: str | None = None  # "too_long", "queue_full", "timeout", "aborted" or "error"
    ended_after: float | None = None  # in place of `latency`, if it was left or failed once queued
    waited_for: Limit | None = None
    preemptions: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    service_tier: ServiceTier = "default"
    user: str | None = None
    max_tokens: int | None = None
    wanted_tokens: int | None = None  # the answer's length had nothing refused it or cut it short
    prefix: Prefix = ()
    system_tokens: int = 0  # how much of its prompt other users may share, if it names a user
    questions: tuple[
        int, ...
    ] = ()  # the tokens of each, or of each text to embed; in prompt_tokens

    @property
    def first_output(self) -> float | None:
        """When its client first had something: a reply that is not streamed comes all at once."""
        return self.latency if self.ttft is None else self.ttft

    @property
    def ended_at(self) -> float:
        return self.arrival + (self.latency or self.ended_after or 0)

    @property
    def is_cut_short(self) -> bool:
        """Whether its answer ended before both its natural end and its `max_tokens`."""
        wanted = min(self.wanted_tokens or 0, self.max_tokens or 0)
        return not self.failure and self.output_tokens < wanted

    def time(self, limit: str) -> float | None:
        """The time that the limit of this name in a `Budget` is for."""
        time: float | None = getattr(self, _LIMITED_TIMES[limit])
        return time


@dataclass(frozen=True, kw_only=True)
class StepRecord:
    """One step. `prefill` gives the prompt tokens computed for each id, recomputation included."""

    start: float
    end: float
    prefill: dict[str, int]
    decode: list[str]
    preempted: list[str]
    finished: list[str]
    kv_tokens: int | None = None
    running: int | None = None
    waiting: int | None = None
    held_by: Limit | None = None  # why those who wait were not let in
    no_room: NoRoom | None = None
    left_out: dict[str, Absence] | None = None  # who had a seat and no row; None in older files
    drafts: dict[str, tuple[int, int]] = field(default_factory=dict)  # tokens drafted, and accepted
    draft_seconds: float = 0.0  # of the step, that a draft model took


@dataclass(frozen=True)
class Stats:
    """A distribution, with nearest-rank percentiles. Every field is None if it has no samples."""

    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    max: float | None = None


@dataclass(frozen=True, kw_only=True)
class LittlesLaw:
    """Requests in the system = arrival rate x mean time in the system, beside a direct count."""

    arrival_rate: float
    mean_latency: float
    in_system: float
    counted_in_system: float


@dataclass(frozen=True, kw_only=True)
class Service:
    """How some requests were served: all of a run's, or one tier's."""

    requests: int
    failed: int
    finished_at: float
    preemptions: int
    requests_per_second: float
    output_tokens_per_second: float
    wait: Stats
    ttft: Stats
    gap: Stats
    latency: Stats
    inference: Stats = Stats()
    failures: dict[str, int] = field(default_factory=dict)
    cut_short: int = 0  # answers
    prompt_tokens_per_second: float | None = None
    cached_share: float | None = None  # of prompt tokens
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    inside_ttft: float | None = None  # shares of the requests that `Budget.counts`
    inside_gap: float | None = None
    inside_targets: float | None = None
    waited_for: dict[Limit, int] = field(default_factory=dict)
    bound_by: Limit | None = None
    arrival_rate: float | None = None
    overloaded: bool = False
    burst: bool = False  # live: a backlog grew, and has cleared
    littles_law: LittlesLaw | None = None  # None without a steady state

    @property
    def queue_grows(self) -> bool:
        """A queue that has reached its limit grows no more, and its latency is steady."""
        return self.overloaded and "queue_full" not in self.failures


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What bound a run, if anything did. Giving `setting` this `value` should improve `figure`."""

    cause: Cause | None
    text: str
    setting: str | None = None  # a field of `Settings`, or "replicas"
    value: int | float | str | None = None
    figure: str | None = None  # a path in the summary, such as "ttft.mean"


@dataclass(frozen=True, kw_only=True)
class Summary(Service):
    """How all requests were served, and what the server did to serve them."""

    peak_running: int | None = None  # a load generator cannot see these
    steps: int | None = None
    batch_size: Stats = Stats()
    peak_waiting: int | None = None
    peak_kv_tokens: int | None = None
    busy_share: float | None = None
    cpu_taken: float | None = None  # by other processes, as a share of what steps wanted
    ttft_target: float | None = None
    gap_target: float | None = None
    tiers: dict[ServiceTier, Service] = field(default_factory=dict)
    diagnosis: Diagnosis | None = None


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits that `percentile` percent of requests must meet together. `gap` is for every gap."""

    ttft: float | None = None
    gap: float | None = None
    mean_gap: float | None = None
    latency: float | None = None
    percentile: float = 90.0

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name in _LIMITED_TIMES if (limit := getattr(self, name))}

    def times(self, request: RequestRecord) -> list[tuple[str, float, float]]:
        """The name of each limit, the request's time, and the limit."""
        return [(name, request.time(name) or 0, limit) for name, limit in self.limits.items()]

    def admits(self, request: RequestRecord) -> bool:
        return not request.failure and all(time <= limit for _, time, limit in self.times(request))

    def counts(self, request: RequestRecord) -> bool:
        """A client that leaves is no miss, unless it had been kept waiting too long already."""
        if request.failure != "aborted":
            return True
        stayed = request.ended_after or 0
        waits = ((request.ttft or stayed, self.ttft), (stayed, self.latency))
        return any(time > limit for time, limit in waits if limit)

    def judged(self, requests: Sequence[RequestRecord]) -> list[RequestRecord]:
        return foreground(list(filter(self.counts, requests)))

    def share_inside(self, judged: Sequence[RequestRecord]) -> float | None:
        return sum(map(self.admits, judged)) / len(judged) if judged else None

    def holds(self, judged: Sequence[RequestRecord]) -> bool:
        return 100 * sum(map(self.admits, judged)) >= self.percentile * len(judged)


@dataclass(frozen=True, kw_only=True)
class KneeStep:
    """One load of a search. A time is its median over requests, then the budget's percentile."""

    rate: float  # offered; 0 for the baseline
    requests: int
    failed: int
    requests_per_second: float
    output_tokens_per_second: float
    ttft: tuple[float, float] | None
    gap: tuple[float, float] | None  # each request's largest
    latency: tuple[float, float] | None
    inside: float  # the share of requests within the budget; a failed one is a miss
    overloaded: bool
    holds: bool
    diagnosis: Diagnosis | None = None


@dataclass(frozen=True)
class Sizing:
    headroom: float
    rate: float  # to plan for
    think_time: float
    users: int
    peak_rate: float | None = None
    replicas: int | None = None


@dataclass(frozen=True, kw_only=True)
class Knee:
    """A search for the highest rate at which a budget holds. Steps are in order of rate."""

    budget: Budget
    baseline: KneeStep | None  # one request at a time
    steps: list[KneeStep]
    capacity: float  # 0 if no rate held
    fails_at: float | None  # None if every rate held
    complete: bool  # whether it narrowed in, or was stopped first
    sizing: Sizing | None = None
    notes: list[str] = field(default_factory=list)  # of a plan
    serve: str | None = None  # the command that a plan ends with


@dataclass(frozen=True, kw_only=True)
class Run:
    """The outcome of a workload under one choice of settings."""

    source: str | None = None  # "simulated", "bench" or "live"
    settings: dict[str, Any]
    simulation: dict[str, Any] | None = None  # the step cost, noise and seed
    measurement: dict[str, Any] | None = None  # what was measured, if it was not simulated
    summary: Summary
    knee: Knee | None = None  # the search that this run came from
    budget: Budget | None = None  # that a fixed load was held to
    requests: list[RequestRecord] = field(repr=False)
    open: list[RequestRecord] | None = field(default=None, repr=False)  # live: not yet ended
    steps: list[StepRecord] | None = field(default=None, repr=False)

    @property
    def about(self) -> dict[str, Any]:
        return self.simulation or self.measurement or {}

    @property
    def has_budget(self) -> bool:
        return bool(self.knee or self.budget)

    @property
    def answers_at_once(self) -> bool:
        """Whether all that it served were decisions or texts to embed, which have no gaps."""
        kinds = (bool(request.questions) for request in self.requests if not request.failure)
        return next(kinds, False) and all(kinds)

    @property
    def goal(self) -> Budget:
        """What it is judged by: its budget if it had one, or else the targets in force."""
        gap = None if self.answers_at_once else self.summary.gap_target
        targets = Budget(ttft=self.summary.ttft_target, gap=gap)
        return self.knee.budget if self.knee else self.budget or targets

    @property
    def relaxed_targets(self) -> dict[str, float]:
        """The targets that it is judged by which nobody gave, and which are over the defaults."""
        if self.has_budget or not self.settings:
            return {}
        defaults = {"ttft": DEFAULT_TTFT_SECONDS, "gap": DEFAULT_GAP_SECONDS}
        limits = self.goal.limits.items()
        return {
            name: it for name, it in limits if it > defaults[name] and not self.settings.get(name)
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the run file. Whatever stops the write, an earlier file at `path` stays whole."""
        with replacing(Path(path)) as file:
            file.writelines(map(str.encode, run_lines(self)))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Run":
        """Read a run file of this version or an earlier one."""
        document = textfiles.read_document(Path(path))
        if not is_run(document):
            raise PacelineError(f"{path} is not a run file; `paceline simulate -o` writes one")
        return run_of_document(document, str(path))


def foreground(requests: Sequence[RequestRecord]) -> list[RequestRecord]:
    """Background work is meant to wait, so it is held to targets only if there is nothing else."""
    return [request for request in requests if request.service_tier != "flex"] or list(requests)


def run_of_document(document: dict[str, Any], source: str) -> Run:
    from pydantic import TypeAdapter, ValidationError  # slow to import, and seldom needed

    version = document["version"]
    if type(version) not in (int, float) or version < 1:
        raise PacelineError(f"{source}: {version!r:.40} is not a version of the run file")
    if version > VERSION:
        raise PacelineError(
            f"{source} is a run file of version {version}, and this Paceline reads up to "
            f"version {VERSION}; upgrade Paceline to open it"
        )
    try:
        run = TypeAdapter(Run).validate_python(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise PacelineError(f"{source}, at {where}: {first['msg']}") from None
    _check_requests(run.requests, source)
    return run


def run_lines(run: Run, **more: object) -> Iterator[str]:
    """JSON with a line for each request and step, which reads and compares well."""
    encode = json.JSONEncoder(default=vars, allow_nan=False).encode
    yield f'{{"version": {VERSION}'
    for name, value in (vars(run) | more).items():
        if isinstance(value, list):
            yield f',\n "{name}": ['
            for index, item in enumerate(value):
                yield f"{',' if index else ''}\n  {encode(item)}"
            yield "\n ]"
        elif value is not None:
            yield f',\n "{name}": {encode(value)}'
    yield "\n}\n"


def is_run(document: object) -> bool:
    """Whether parsed JSON claims to be a run file, of any version."""
    return isinstance(document, dict) and "version" in document and "arrival" not in document


def _check_requests(requests: list[RequestRecord], source: str) -> None:
    """What a file edited by hand could break, and whoever replays it relies on."""
    ids = set()
    for index, request in enumerate(requests):
        place = f"{source}, at requests.{index}"
        for name, value in vars(request).items():
            if isinstance(value, int | float) and not 0 <= value < 1e15:
                raise PacelineError(f"{place}.{name}: {value} is out of range")
        if any(tokens < 0 for _, tokens in request.prefix):
            raise PacelineError(f"{place}.prefix: a part has a negative length")
        if min(request.questions, default=0) < 0 or sum(request.questions) > request.prompt_tokens:
            raise PacelineError(f"{place}.questions: these must be parts of prompt_tokens")
        if request.id in ids:
            raise PacelineError(f"{place}.id: {request.id!r} appears twice")
        ids.add(request.id)
