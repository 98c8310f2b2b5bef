"""The load generator: plays a workload against a live server, and writes down a run."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any, Self

import uvloop

from paceline.capacity.analysis.knee import BASELINE_REQUESTS, Search
from paceline.capacity.loadgen.exchange import MeasuredReply, send
from paceline.capacity.loadgen.probe import Probe
from paceline.capacity.loadgen.remote import Remote
from paceline.capacity.workloads.workload import RETRY_AFTER_SECONDS, Call, Workload
from paceline.config import DEFAULT_GAP_SECONDS, DEFAULT_TTFT_SECONDS
from paceline.errors import PacelineError
from paceline.machine import allow_open_files
from paceline.scheduling import Targets
from paceline.telemetry.diagnosis import diagnosed
from paceline.telemetry.profile import profile_of_run
from paceline.telemetry.run import Budget, RequestRecord, Run
from paceline.telemetry.summary import Tally, summarize
from paceline.telemetry.words import figure, seconds

LATE_SECONDS = 0.025
_LATE_SHARE = 0.02
_STEP_SECONDS, _LONGEST_STEP_SECONDS = 20.0, 180.0


@dataclass
class _Playback:
    """One workload being played."""

    progress: Callable[[int], object]
    salt: str = field(default_factory=lambda: secrets.token_hex(2))
    began: float = field(default_factory=time.monotonic)
    delays: list[float] = field(default_factory=list)  # of each send, after its scheduled time
    replies: list[tuple[Call, float, MeasuredReply]] = field(default_factory=list)  # when due


class LoadGenerator:
    """Use it as a context manager. Making one tries `workload`'s kinds of call on the server."""

    def __init__(
        self,
        remote: Remote,
        workload: Workload,
        budget: Budget | None = None,
        *,
        model: str | None = None,
        stream: bool = True,
        timeout: float = 120.0,
    ) -> None:
        self.stopped = False
        self.problems: dict[str, str] = {}  # the first of each kind of failure, in words
        self._remote, self._timeout, self._budget = remote, timeout, budget
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._task: asyncio.Task[Any] | None = None
        allow_open_files(2**16)  # each request in flight holds one, and 1,024 is the usual limit

        async def prepare() -> None:
            self._session = remote.session()
            probe = Probe(remote, self._session, timeout)
            self._bodies = await probe.bodies(workload, model, stream)
            self._server_run = await probe.server_run()

        try:
            self._runner.run(prepare())
        except BaseException:
            self.__exit__()
            raise
        server = self._server_run and self._server_run.summary
        self._targets = Targets(
            (budget and budget.ttft) or (server and server.ttft_target) or DEFAULT_TTFT_SECONDS,
            (budget and budget.gap) or (server and server.gap_target) or DEFAULT_GAP_SECONDS,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.run(self._session.close())
        self._runner.close()

    def stop(self) -> None:
        """End the present run with what it has, and make no more. A signal handler may call it."""
        self.stopped = True
        if task := self._task:
            task.get_loop().call_soon_threadsafe(task.cancel)

    def run(
        self,
        workload: Workload,
        duration: float,
        progress: Callable[[int], object] = lambda _: None,
    ) -> Run | None:
        """Sends nothing after `duration` seconds. None if it was stopped before any reply came."""
        if self.stopped:
            return None
        played = _Playback(progress)
        play = self._open_loop if workload.clients is None else self._closed_loop
        self._runner.run(self._until_stopped(play(workload, duration, played)))
        if not played.replies and not self.stopped:
            raise PacelineError(f"no request is due within --duration ({seconds(duration)})")
        return self._run_of(workload, played) if played.replies else None

    async def _until_stopped(self, work: Coroutine[Any, Any, None]) -> None:
        self._task = asyncio.create_task(work)
        if self.stopped:
            self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task
        self._task = None

    async def _open_loop(self, workload: Workload, duration: float, played: _Playback) -> None:
        first = workload.calls[0].arrival
        async with asyncio.TaskGroup() as group:
            for call in workload.calls:
                if call.arrival - first > duration:
                    break
                due = played.began + call.arrival - first
                while (early := due - time.monotonic()) > 0:
                    await asyncio.sleep(early)
                group.create_task(self._call(call, due, played))

    async def _closed_loop(self, workload: Workload, duration: float, played: _Playback) -> None:
        async def client(calls: Iterator[Call]) -> None:
            for call in calls:
                if time.monotonic() + call.arrival - played.began > duration:
                    return
                await asyncio.sleep(call.arrival)
                reply = await self._call(call, time.monotonic(), played)
                if reply.failure == "queue_full":
                    await asyncio.sleep(RETRY_AFTER_SECONDS)

        shared = iter(workload.calls)
        async with asyncio.TaskGroup() as group:
            for _ in range(min(workload.clients or 1, len(workload.calls))):
                group.create_task(client(shared))

    async def _call(self, call: Call, due: float, played: _Playback) -> MeasuredReply:
        """Its time runs from when it was `due`, so that a late send cannot hide any waiting."""
        route, body = self._bodies.of(call, played.salt)
        played.delays.append(time.monotonic() - due)
        reply = await send(self._session, self._remote.root + route, body, due + self._timeout)
        if reply.failure:
            self.problems.setdefault(reply.failure, reply.problem)
        played.replies.append((call, due, reply))
        played.progress(len(played.replies))
        return reply

    def _run_of(self, workload: Workload, played: _Playback) -> Run:
        played.replies.sort(key=lambda each: each[1])
        requests = [_record(call, due, played.began, reply) for call, due, reply in played.replies]
        tally = Tally(sees_steps=False)
        for call, _, reply in played.replies:
            if not reply.failure:
                tally.gaps[call.service_tier].update(_gaps_between_steps(reply))
        server = self._server_run
        if server and not self.stopped:
            tally.cpu_taken = self._runner.run(self._cpu_taken(time.monotonic() - played.began))
        profile = server and profile_of_run(server, "")
        run = Run(
            source="bench",
            settings=server.settings if server else {},
            measurement={
                "workload": workload.name,
                "url": self._remote.root,
                "model": self._bodies.model,
                "engine": server and server.about.get("engine"),
                "cost": profile and profile.cost.as_given(),
                "cache_layout": profile and asdict(profile.cache_layout),
                "notes": [*workload.notes, *self._notes(workload, played, requests)],
            },
            summary=summarize(requests, tally, self._targets, open_loop=workload.clients is None),
            budget=self._budget,
            requests=requests,
        )
        return diagnosed(run)

    async def _cpu_taken(self, last_seconds: float) -> float | None:
        """A server that the load has brought down must not cost the run."""
        with contextlib.suppress(PacelineError):
            match await self._remote.get(self._session, f"/run?steps=0&last={last_seconds:.3f}s"):
                case {"summary": {"cpu_taken": float(share)}}:
                    return share
        return None

    def _notes(
        self, workload: Workload, played: _Playback, requests: list[RequestRecord]
    ) -> Iterator[str]:
        sent, ended = len(played.delays), len(requests)
        if self.stopped:
            yield (
                f"Interrupted after {ended:,} replies. Left out as unanswered: {sent - ended:,}, "
                "so the times err on the short side."
            )
        elif sent < len(workload.calls):
            yield f"--duration allowed {sent:,} of the {len(workload.calls):,} requests."
        if self._remote.is_this_machine():
            yield "The load generator shares the server's CPU, which slows the server a little."
        late = [delay for delay in played.delays if delay > LATE_SECONDS]
        if len(late) > _LATE_SHARE * sent:
            yield (
                f"The load generator was itself late with {len(late):,} requests, by up to "
                f"{seconds(max(late))}. That time is counted against the server."
            )
        served = [(call, reply) for call, _, reply in played.replies if not reply.failure]
        if any(reply.output_tokens is None and not call.questions for call, reply in served):
            yield "The server sent no `usage`, so chunks are counted as tokens."


def _gaps_between_steps(reply: MeasuredReply) -> list[float]:
    """Accepted drafts come with the token before them, and would pass for very short gaps."""
    gaps = sorted((round(b - a, 6) for a, b in pairwise(reply.token_times)), reverse=True)
    accepted = reply.timing.get("accepted_tokens")
    if accepted and reply.output_tokens:
        return gaps[: max(0, reply.output_tokens - accepted - 1)]
    return gaps


def _record(call: Call, due: float, began: float, reply: MeasuredReply) -> RequestRecord:
    arrival, times = round(due - began, 6), reply.token_times
    if reply.failure:
        return call.record(arrival, output_tokens=0, failure=reply.failure)
    tokens = len(times) if reply.output_tokens is None else reply.output_tokens
    latency = round(reply.ended_at - due, 6)
    streamed = len(times) > 1 and tokens > 1
    return call.record(
        arrival,
        prompt_tokens=reply.prompt_tokens or call.total_prompt_tokens,
        output_tokens=0 if call.questions else tokens,
        cached_tokens=reply.cached_tokens,
        ttft=latency if call.questions else round(times[0] - due, 6) if times else None,
        latency=latency,
        mean_gap=round((times[-1] - times[0]) / (tokens - 1), 6) if streamed else None,
        max_gap=round(max(b - a for a, b in pairwise(times)), 6) if streamed else None,
        **reply.timing,
    )


def find_knee(
    generator: LoadGenerator,
    workload: Workload,
    budget: Budget,
    duration: float | None = None,
    stage: Callable[[str, int], Callable[[int], object]] = lambda *_: lambda _: None,
) -> Run | None:
    """A baseline, then steps that each last `duration` or use up `workload`.

    `stage` is told each one's title and size, and returns what counts its replies.
    """
    alone = workload.one_at_a_time(BASELINE_REQUESTS)
    counter = stage("One at a time", len(alone.calls))
    baseline = generator.run(alone, duration or _STEP_SECONDS, counter)
    if baseline is None:
        return None
    latency = baseline.summary.latency.mean or 1.0
    # A slow model needs longer steps to give enough samples.
    step_seconds = duration or min(max(_STEP_SECONDS, 40 * latency), _LONGEST_STEP_SECONDS)

    def trial(rate: float) -> Run | None:
        if generator.stopped:
            return None
        step = workload.at_rate(rate, max(2, int(rate * step_seconds)))
        counter = stage(f"{figure(rate)} a second", len(step.calls))
        run = generator.run(step, math.inf, counter)
        return None if generator.stopped else run  # a partial step lacks its slowest replies

    lowest_rate = 2 / step_seconds
    return Search(trial, budget, lowest_rate=lowest_rate).run(
        max(0.5 / latency, lowest_rate), baseline
    )
