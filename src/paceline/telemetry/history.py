"""The engine's recent past, as a run. It is bounded, and holds no text.

The engine's thread only appends finished records. Whoever asks for the run copies the containers,
which the GIL makes atomic, and does the sums on its own thread.
"""

import time
from array import array
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count, groupby
from typing import Any, NamedTuple

from paceline.config import SCHEDULING_OPTIONS
from paceline.records import BLOCK_TOKENS, Timing
from paceline.scheduling import Load, PlannedStep, Request, Sample, Scheduler, Status
from paceline.telemetry.contention import Contention
from paceline.telemetry.diagnosis import diagnosed
from paceline.telemetry.drafting import drafting_in
from paceline.telemetry.recording import failed_outcome, request_outcome, step_record
from paceline.telemetry.run import Prefix, RequestRecord, Run, StepRecord
from paceline.telemetry.summary import Tally, summarize

MOST_REQUESTS = 2000
MOST_STEPS = 4000
MOST_BYTES = 16 * 2**20  # for what grows with a request's length

_BYTES_PER_HASH = 64
_SAME_MOMENT = 5e-6  # times are rounded to the microsecond
_ONLY_THE_LATEST = f"Only the latest {MOST_REQUESTS:,} refusals are counted."


class _Open(NamedTuple):
    request: Request
    gaps: "array[float]"  # of its first choice, which stands for them all


@dataclass(frozen=True, slots=True)
class _Ended:
    record: RequestRecord
    ended_at: float
    timing: Timing
    gaps: Sequence[float]
    hashes: list[bytes]  # the prefix cache's, of its prompt's blocks; they never leave here

    @property
    def size(self) -> int:
        return 4 * len(self.gaps) + _BYTES_PER_HASH * len(self.hashes)


class _Step(NamedTuple):
    record: StepRecord
    size: int
    sample: Sample


@dataclass(frozen=True, slots=True)
class Standing:
    """Where a request that has not ended is now."""

    age: float
    has_seat: bool
    is_answered: bool  # and yet open, as under `static`
    ahead: int  # requests that came before it, and have not started either
    latest_step: StepRecord | None  # if any was planned since it arrived
    settings: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Recalled:
    """One request, and those of its steps that are still kept."""

    record: RequestRecord
    state: Timing | Standing  # it has a timing once it has ended
    steps: list[StepRecord]
    passed_by: list[str]  # those that arrived after it, and started before it


class History:
    """Times are given on the monotonic clock, and kept as seconds since the engine started."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._origin = time.monotonic()
        self._open: dict[str, _Open] = {}
        self._ended: dict[str, _Ended] = {}  # oldest first
        self._bytes = 0
        self._forgotten_until = 0.0
        self._steps: deque[_Step] = deque(maxlen=MOST_STEPS)
        self._refused: deque[RequestRecord] = deque(maxlen=MOST_REQUESTS)
        self._refusal_numbers = count(1)
        self._contention = Contention()

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self._scheduler.config, name) for name in SCHEDULING_OPTIONS}

    @property
    def latest_step(self) -> StepRecord | None:
        return self._steps[-1].record if self._steps else None

    def add_refusal(self, now: float) -> None:
        """A request found the queue full. Nobody read its prompt, and any thread may say so."""
        id, at = f"refused-{next(self._refusal_numbers)}", self._since(now)
        self._refused.append(
            RequestRecord(id=id, arrival=at, prompt_tokens=0, output_tokens=0, failure="queue_full")
        )

    def add_request(self, request: Request) -> None:
        self._open[request.id] = _Open(request, array("f"))

    def add_step(self, step: PlannedStep, now: float, load: Load, ended: list[Request]) -> None:
        """Call this once the step is committed, and before `add_ending` for those that it ended."""
        record = step_record(step, self._since(step.planned_at), self._since(now), ended, load)
        # The work since `now` belongs to the step too: the next one has waited for it.
        sample = step.work, time.monotonic() - step.planned_at - step.draft_seconds
        self._steps.append(_Step(record, len(step.rows), sample))
        self._contention.sample(record.end)
        for sequence, gap in step.gaps.items():
            if not sequence.index:
                self._open[sequence.request.id].gaps.append(gap)

    def add_ending(self, request: Request, now: float) -> None:
        if request.outcome:  # else the engine itself has stopped
            finished = request.outcome == "finished"
            outcome = request_outcome(request) if finished else failed_outcome(request)
            record, gaps = replace(self._record(request), **outcome), self._open[request.id].gaps
            hashes = request.sequences[0].block_hashes[: len(request.prompt) // BLOCK_TOKENS]
            self._keep(_Ended(record, self._since(now), request.timing(now), gaps, hashes))
        self._open.pop(request.id, None)

    def run(self, name: str, seconds: float | None = None, most_steps: int = MOST_STEPS) -> Run:
        """All that is kept, or what ended in the last `seconds`. `name` is the model's."""
        scheduler, now = self._scheduler, self._since(time.monotonic())
        since = 0.0 if seconds is None else now - seconds
        opened, kept = list(self._open.values()), self._ended.copy()
        ended = [each for each in kept.values() if each.ended_at > since]
        ended.sort(key=lambda each: each.record.arrival)
        steps = [each for each in self._steps.copy() if each.record.end > since]
        users: dict[str | None, str | None] = {None: None}

        def without_name(record: RequestRecord, prefix: Prefix = ()) -> RequestRecord:
            user = users.setdefault(record.user, f"user{len(users)}")
            return replace(record, user=user, prefix=prefix)

        requests = list(map(without_name, (each.record for each in ended), _prefixes(ended)))
        start = max(since, self._forgotten_until)
        refused = [record for record in self._refused.copy() if record.arrival >= start]
        requests += refused
        requests.sort(key=lambda record: record.arrival)
        still_open = [self._record(it.request) for it in opened if it.request.id not in kept]
        settings = self.settings
        cost = scheduler.cost.matched([step.sample for step in steps])
        drafting = drafting_in([step.record for step in steps])
        tally = _tally(ended, steps)
        tally.cpu_taken = self._contention.share_since(start)
        tally.has_cleared = sum(record.ttft is None for record in still_open) <= 1
        run = Run(
            source="live",
            settings=settings,
            measurement={
                "workload": "recent traffic",
                "model": name,
                "notes": [_ONLY_THE_LATEST] * (len(refused) == MOST_REQUESTS),
                "cost": cost.as_given(),
                "cache_layout": asdict(scheduler.memory.layout),
                "drafting": drafting and asdict(drafting),
                "now": now,
            },
            summary=summarize(requests, tally, scheduler.targets),
            requests=requests,
            open=list(map(without_name, still_open)),
            steps=[step.record for step in steps[max(0, len(steps) - most_steps) :]],
        )
        return diagnosed(run)

    def samples(self, after: float) -> list[Sample]:
        since = self._since(after)
        return [step.sample for step in self._steps.copy() if step.record.end > since]

    def recall(self, request_id: str) -> Recalled | None:
        now, opened, kept = self._since(time.monotonic()), self._open.copy(), self._ended.copy()
        steps = [step.record for step in self._steps.copy()]
        in_progress = {id: self._record(it.request) for id, it in opened.items() if id not in kept}
        state: Timing | Standing
        if ended := kept.get(request_id):
            record, state = ended.record, ended.timing
            started = record.arrival + ended.timing.queue_ms / 1000
        elif request_id in in_progress:
            record, sequences = in_progress[request_id], opened[request_id].request.sequences
            started = now if record.wait is None else record.arrival + record.wait
            state = Standing(
                age=now - record.arrival,
                has_seat=any(s.status in (Status.PREFILLING, Status.DECODING) for s in sequences),
                is_answered=all(s.finish_reason for s in sequences),
                ahead=sum(
                    r.wait is None and r.arrival < record.arrival for r in in_progress.values()
                ),
                latest_step=steps[-1] if steps and steps[-1].start >= record.arrival else None,
                settings=self.settings,
            )
        else:
            return None
        own = [s for s in steps if request_id in (*s.prefill, *s.decode, *s.preempted)]
        others = [*(each.record for each in kept.values()), *in_progress.values()]
        return Recalled(replace(record, user=None), state, own, _passers(record, started, others))

    def _since(self, moment: float) -> float:
        return round(moment - self._origin, 6)

    def _record(self, request: Request) -> RequestRecord:
        """What is known of a request however far it has got."""
        questions = tuple(map(len, request.branches)) if request.is_decision else ()
        answers = [] if questions else [s.output_tokens for s in request.sequences]
        started_at, first_token_at = request.account.started_at, request.account.first_token_at
        is_open = request.outcome is None
        return RequestRecord(
            id=request.id,
            arrival=self._since(request.arrival),
            prompt_tokens=request.prompt_tokens,
            output_tokens=sum(answers),
            wait=round(started_at - request.arrival, 6) if is_open and started_at else None,
            ttft=round(first_token_at - request.arrival, 6) if is_open and first_token_at else None,
            preemptions=request.account.preemptions,
            service_tier="flex" if request.background else "default",
            user=request.scope.user,
            system_tokens=request.scope.system_tokens,
            max_tokens=request.max_tokens,
            wanted_tokens=max(answers, default=None),
            questions=questions,
        )

    def _keep(self, ended: _Ended) -> None:
        if earlier := self._ended.pop(ended.record.id, None):
            self._bytes -= earlier.size
        self._ended[ended.record.id] = ended
        self._bytes += ended.size
        while len(self._ended) > MOST_REQUESTS or self._bytes > MOST_BYTES:
            oldest = self._ended.pop(next(iter(self._ended)))
            self._bytes -= oldest.size
            self._forgotten_until = oldest.ended_at


def _passers(request: RequestRecord, started: float, others: list[RequestRecord]) -> list[str]:
    starts = {
        other.id: other.arrival + other.wait
        for other in others
        if other.wait is not None and other.arrival > request.arrival
    }
    return sorted(
        (id for id in starts if starts[id] < started - _SAME_MOMENT), key=starts.__getitem__
    )


def _tally(ended: Sequence[_Ended], steps: Sequence[_Step]) -> Tally:
    tally = Tally(seconds=steps[-1].record.end - steps[0].record.start if steps else None)
    for each in ended:
        if each.record.failure is None:
            tally.gaps[each.record.service_tier].update(each.gaps)
    for step, size, _ in steps:
        load = Load(0, step.running or 0, step.waiting or 0, step.kv_tokens or 0, 0, None)
        tally.add_step(step.end - step.start, size, load)
    return tally


def _prefixes(ended: Sequence[_Ended]) -> list[Prefix]:
    """Which prompts start alike. Blocks in a row that the same requests have become one part."""
    uses = Counter(block for each in ended for block in each.hashes)
    numbers: dict[bytes, int] = {}

    def prefix(hashes: list[bytes]) -> Prefix:
        parts = (list(run) for users, run in groupby(hashes, uses.__getitem__) if users > 1)
        return tuple(
            (numbers.setdefault(part[0], len(numbers) + 1), len(part) * BLOCK_TOKENS)
            for part in parts
        )

    return [prefix(each.hashes) for each in ended]
