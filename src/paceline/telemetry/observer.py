"""The one thing that the engine's loop tells of what it does. It calls this on its own thread."""

import time
from collections.abc import Mapping, Sequence

from paceline.scheduling import PlannedStep, Request, Scheduler
from paceline.telemetry.history import History
from paceline.telemetry.stats import EngineStats, Phase, RequestEnding


class Observer:
    """Keeps `stats` for `/metrics`, and `history` for `/run` and `/requests`."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.stats = EngineStats(scheduler.load())
        self.history = History(scheduler)
        self._scheduler = scheduler
        self._lap_began = time.monotonic()
        self._earlier_kernels: Mapping[str, float] = {}  # of runners that have been unloaded

    def lap(self, phase: Phase | None) -> float:
        """Charge the time since the last lap to `phase`, or to nothing, and return the time."""
        now = time.monotonic()
        if phase:
            self.stats.phase_seconds[phase] += now - self._lap_began
        self._lap_began = now
        return now

    def on_arrival(self, request: Request) -> None:
        self.stats.add_arrival(request)
        self.history.add_request(request)

    def on_plan(self) -> None:
        self.stats.load = self._scheduler.load()
        self.lap("plan")

    def on_commit(
        self, step: PlannedStep, ended: list[Request], now: float, kernels: Mapping[str, float]
    ) -> None:
        """`kernels` has the runner's time so far, by kind of work."""
        self.lap("plan")
        self.stats.add_step(step, now)
        if earlier := self._earlier_kernels:
            kernels = {kind: seconds + earlier.get(kind, 0) for kind, seconds in kernels.items()}
        self.stats.kernel_seconds = kernels
        self.history.add_step(step, now, self.stats.load, ended)

    def on_load(self) -> None:
        self.stats.loads += 1
        self._earlier_kernels = self.stats.kernel_seconds

    def on_failed_step(self) -> None:
        self.stats.failed_steps += 1

    def on_ending(
        self, request: Request, ending: RequestEnding, finish_reasons: Sequence[str] = ()
    ) -> None:
        now = time.monotonic()
        self.stats.add_ending(request, ending, finish_reasons, now)
        self.history.add_ending(request, now)
