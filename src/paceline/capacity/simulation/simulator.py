"""Drives the server's scheduler on a virtual clock. Here a step is only the time that it takes."""

import heapq
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice

from paceline.capacity.workloads.workload import MOST_QUESTIONS, RETRY_AFTER_SECONDS, Call, Workload
from paceline.errors import InvalidRequest, Overloaded
from paceline.records import CacheScope, Draw, StepResult
from paceline.scheduling import PlannedStep, Request, Scheduler, Work, routing
from paceline.scheduling.speculation import Proposer, Speculator
from paceline.telemetry.recording import request_outcome, step_record
from paceline.telemetry.run import RequestRecord, StepRecord
from paceline.telemetry.summary import Tally, to_nanosecond

_GREEDY = Draw()
_MOST_MARKS = 65536


@dataclass(slots=True)
class _Flight:
    """What only the simulator knows about a request that is in the system."""

    call: Call
    number: int  # in order of arrival, from 0
    stops_at: int  # its length when the token is drawn that ends its answer
    gaps: Counter[float]  # its tier's


@dataclass(slots=True)
class _Replica:
    """A step is committed as soon as it is planned, so a replica lives ahead of the clients."""

    number: int
    scheduler: Scheduler
    speculator: Speculator | None
    sent: routing.Memory = field(default_factory=lambda: routing.Memory(_MOST_MARKS))
    open_requests: int = 0  # once its latest step is over
    step_ends_at: float = 0.0
    step_endings: int = 0
    idle: bool = True

    def load(self, now: float) -> int:
        """Those that the running step is to end still count."""
        return self.open_requests + (self.step_endings if now < self.step_ends_at else 0)


class Simulator:
    """Plays the clients, the router and the model.

    There is a scheduler for each replica. `step_seconds` is the truth, which no policy sees.
    `request_seconds` is what a client waits beyond the engine, for HTTP and tokenising.
    """

    def __init__(
        self,
        workload: Workload,
        schedulers: Sequence[Scheduler],
        step_seconds: Callable[[Work], float],
        keep_steps: bool,
        request_seconds: float = 0.0,
        proposer: Proposer | None = None,
    ) -> None:
        self.tally = Tally(replicas=len(schedulers))
        self.steps: list[StepRecord] | None = [] if keep_steps else None
        self._config = schedulers[0].config
        self._replicas = [
            _Replica(number, scheduler, Speculator(scheduler, [proposer]) if proposer else None)
            for number, scheduler in enumerate(schedulers)
        ]
        self._turns: list[tuple[float, int]] = []  # when each replica that is not idle plans next
        self._step_seconds = step_seconds
        self._request_seconds = request_seconds
        self._flights: dict[Request, _Flight] = {}
        self._records: dict[int, RequestRecord] = {}
        # An open loop sends everything on schedule; a closed one keeps the rest for later.
        self._unsent = enumerate(workload.calls)
        self._due = [
            (to_nanosecond(call.arrival), index, call)
            for index, call in islice(self._unsent, workload.clients)
        ]
        heapq.heapify(self._due)
        # Unshared blocks matter only if they can push others out of the cache, or if their owner
        # can be preempted and come back for them. Otherwise keeping them would only cost memory.
        kinds = {(call.service_tier, call.user) for call in workload.calls}
        self._cache_everything = self._config.kv_cache_tokens is not None or len(kinds) > 1

    def run(self, progress: Callable[[int], object]) -> list[RequestRecord]:
        """Play the workload to its end. `progress` is told how many requests have ended."""
        due, turns, ended = self._due, self._turns, 0
        while due or turns:
            if due and (not turns or due[0][0] <= turns[0][0]):
                arrival, _, call = heapq.heappop(due)
                self._arrive(call, arrival)
            else:
                now, number = heapq.heappop(turns)
                self._take_turn(self._replicas[number], now)
            if len(self._records) > ended:
                progress(ended := len(self._records))
        return [self._records[number] for number in range(ended)]

    def _arrive(self, call: Call, arrival: float) -> None:
        number = len(self._records) + len(self._flights)
        request = Request(
            call.id,
            _prompt(call, number),
            [_GREEDY] * (len(call.questions) or 1),
            call.max_tokens,
            arrival,
            background=call.service_tier == "flex",
            scope=CacheScope(call.user, None, call.system_tokens),
            cacheable_tokens=None if self._cache_everything else call.prefix_tokens,
            branches=_branches(call, number),
            is_decision=bool(call.questions),
        )
        replica = self._route(call, request.scope, arrival)
        try:
            if self._config.queue_is_full(replica.load(arrival)):
                raise Overloaded
            replica.scheduler.add(request)
        except InvalidRequest:
            self._records[number] = call.record(arrival, output_tokens=0, failure="too_long")
            self._free_client(arrival)
        except Overloaded:
            self._records[number] = call.record(arrival, output_tokens=0, failure="queue_full")
            self._free_client(arrival + RETRY_AFTER_SECONDS)
        else:
            gaps = self.tally.gaps[call.service_tier]
            stops_at = call.prompt_tokens + call.output_tokens - 1
            self._flights[request] = _Flight(call, number, stops_at, gaps)
            replica.open_requests += 1
            if replica.idle:
                replica.idle = False
                heapq.heappush(self._turns, (arrival, replica.number))

    def _route(self, call: Call, scope: CacheScope, now: float) -> _Replica:
        if len(self._replicas) == 1:
            return self._replicas[0]
        ends = accumulate(tokens for _, tokens in call.prefix)
        marks = [
            ((part, at, scope.owner(at)), at)
            for (part, tokens), end in zip(call.prefix, ends, strict=True)
            for at in (min(end, max(end - tokens, scope.system_tokens)), end)
            if at > end - tokens
        ]
        [best, *_] = routing.ranked(
            {each.number: each.load(now) for each in self._replicas},
            {each.number: each.sent.saved_tokens(marks) for each in self._replicas},
            self._config.max_concurrent_requests,
        )
        if self._config.prefix_cache:
            self._replicas[best].sent.add(marks)
        return self._replicas[best]

    def _free_client(self, now: float) -> None:
        """In a closed loop, a client who has had its reply thinks, and sends the next call."""
        for index, call in islice(self._unsent, 1):
            heapq.heappush(self._due, (to_nanosecond(now + call.arrival), index, call))

    def _take_turn(self, replica: _Replica, start: float) -> None:
        scheduler, speculator = replica.scheduler, replica.speculator
        if not (step := scheduler.plan(start, speculator.add_drafts if speculator else None)):
            assert not replica.open_requests, "the scheduler has requests, but planned no step"
            replica.idle = True
            return
        end = to_nanosecond(start + step.draft_seconds + self._step_seconds(step.work))
        load = scheduler.load()
        self.tally.add_step(end - start, len(step.rows), load)
        result = self._make_tokens(step)
        ended = scheduler.commit(step, result, end)
        if speculator:
            speculator.learn(result)
            for request in ended:
                speculator.forget(request)
        seconds, flights = end - start, self._flights
        usual_gap = round(seconds, 6)  # to the microsecond, so that few are distinct
        for sequence, gap in step.gaps.items():
            flights[sequence.request].gaps[usual_gap if gap == seconds else round(gap, 6)] += 1
        replica.step_ends_at, replica.step_endings = end, len(ended)
        replica.open_requests -= len(ended)
        heapq.heappush(self._turns, (end, replica.number))
        if self.steps is not None:
            self.steps.append(step_record(step, start, end, ended, load))
        for request in ended:
            flight = self._flights.pop(request)
            self._records[flight.number] = _served(flight, request, self._request_seconds)
            request.sequences.clear()  # a cycle, which would keep its tokens until a collection
            self._free_client(end + self._request_seconds)

    def _make_tokens(self, step: PlannedStep) -> StepResult:
        """Stand in for the runner."""
        result = StepResult({})
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            if row.readout is not None:
                flight = self._flights[sequence.request]
                tokens = result.tokens[sequence.id] = [~flight.number]
                end = row.start + row.count
                for draft in row.drafts:
                    if draft != tokens[0] or end == flight.stops_at:
                        break
                    tokens.append(draft)
                    end += 1
                if end == flight.stops_at:
                    result.stopped.add(sequence.id)
        return result


def _prompt(call: Call, number: int) -> Sequence[int]:
    """Tokens that match another prompt's just as far as the two share parts of a prefix.

    Parts have positive numbers, so a request's own tokens start from a negative one. A long queue
    holds many prompts, so they are kept in the smallest form that will do.
    """
    if not call.prefix:
        return range(~number, ~number - call.prompt_tokens, -1)
    tokens = array("i")
    for token, count in (*call.prefix, (~number, call.prompt_tokens - call.prefix_tokens)):
        tokens += array("i", [token]) * count
    return tokens


def _branches(call: Call, number: int) -> list[list[int]]:
    """Tokens that no other question has, whether of this request or of another."""
    return [
        [~(number * MOST_QUESTIONS + index)] * tokens for index, tokens in enumerate(call.questions)
    ]


def _served(flight: _Flight, request: Request, outside_seconds: float) -> RequestRecord:
    tokens = 0 if request.is_decision else request.sequences[0].output_tokens
    outcome = request_outcome(request)
    for name in ("ttft", "latency"):
        outcome[name] = to_nanosecond(outcome[name] + outside_seconds)
    return flight.call.record(request.arrival, output_tokens=tokens, **outcome)
