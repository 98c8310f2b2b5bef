"""Which models are in memory, when they do not all fit.

A model that has requests is loaded in its turn, and the least recently used idle ones make room.
If only busy ones could, each first has a *stay* that is worth its loading. Then it is drained: it
admits nobody more, and leaves when its running answers end. Its queue waits for its return.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple

from paceline.scheduling.scheduler import Scheduler
from paceline.scheduling.sharing.turns import Key

STAY_SECONDS = 1.0
"""The time in steps that a busy model has before it must make room."""

STAY_FACTOR = 5
"""Times as long as its loading took, if that is more: so loading takes at most a sixth."""

BACKGROUND_STAY_SECONDS = 30.0
"""The stay, if only background work waits for the room."""

_MOST_PREEMPTIONS = 3  # after these a sequence may finish, or a long prompt might never be read


class Demand(NamedTuple):
    """Of a model that has requests."""

    interactive: bool  # not all of them are background work
    must_finish: bool  # some are running, and should not be preempted


def demand_of(scheduler: Scheduler) -> Demand | None:
    if not (scheduler.running or scheduler.waiting or scheduler.background):
        return None
    interactive = bool(scheduler.waiting) or any(not s.background for s in scheduler.running)
    must_finish = any(
        not s.background
        or s.request.account.preemptions >= _MOST_PREEMPTIONS * len(s.request.draws)
        for s in scheduler.running
    )
    return Demand(interactive, must_finish)


@dataclass(frozen=True, slots=True)
class Swap(Generic[Key]):
    unload: list[Key]
    load: Key


@dataclass(slots=True)
class _Stay:
    due_seconds: float
    served_seconds: float = 0.0
    used_at: float = 0.0


class Residency(Generic[Key]):
    """One model loads at a time. Each `Swap` is answered by `note_loaded` or `note_failed`."""

    def __init__(self, bound_bytes: int, sizes: Mapping[Key, int], loaded: Iterable[Key]) -> None:
        """No model is larger than the bound."""
        self.draining: list[Key] = []  # these are to admit nobody
        self._bound_bytes, self._sizes = bound_bytes, sizes
        self._stays = {model: _Stay(STAY_SECONDS) for model in loaded}  # in order of loading
        self._waiting_since: dict[Key, float] = {}
        self._next: Key | None = None  # for whom `draining` makes room
        self._loading = False

    def plan(self, demands: Mapping[Key, Demand], now: float) -> Swap[Key] | None:
        since = self._waiting_since = {
            model: self._waiting_since.get(model, now)
            for model in demands
            if model not in self._stays
        }
        if self._loading:
            return None

        def place(model: Key) -> float:
            return since[model] + (0 if demands[model].interactive else BACKGROUND_STAY_SECONDS)

        first = min(since, key=place, default=None)
        if first != self._next:
            self._next, self.draining = first, []
        if first is None:
            return None
        # Those that have been chosen stay so. Otherwise each might admit more before it is empty.
        leaving = self.draining or self._to_make_room(first, demands)
        if leaving is None:
            return None
        if any(model in demands and demands[model].must_finish for model in leaving):
            self.draining = leaving
            return None
        for model in leaving:
            del self._stays[model]
        self.draining, self._loading = [], True
        return Swap(leaving, first)

    def note_loaded(self, model: Key, seconds: float, now: float) -> None:
        self._stays[model] = _Stay(max(STAY_SECONDS, STAY_FACTOR * seconds), used_at=now)
        self._loading = False

    def note_failed(self) -> None:
        self._loading = False

    def note_step(self, model: Key, start: float, end: float) -> None:
        self._stays[model].served_seconds += end - start
        self._stays[model].used_at = end

    def _to_make_room(self, newcomer: Key, demands: Mapping[Key, Demand]) -> list[Key] | None:
        """Those that must leave, or None if too few have had their stay."""
        stays, sizes = self._stays, self._sizes
        least = 0.0 if demands[newcomer].interactive else BACKGROUND_STAY_SECONDS
        idle = sorted((m for m in stays if m not in demands), key=lambda m: stays[m].used_at)
        busy = [
            model
            for model, stay in stays.items()
            if model in demands and stay.served_seconds >= max(stay.due_seconds, least)
        ]
        leaving = [*idle, *busy]
        kept_bytes = sum(sizes[model] for model in stays if model not in leaving)
        free_bytes = self._bound_bytes - sizes[newcomer] - kept_bytes
        if free_bytes < 0:
            return None
        for model in leaving[::-1]:  # as many as fit stay after all, the most wanted first
            if sizes[model] <= free_bytes:
                free_bytes -= sizes[model]
                leaving.remove(model)
        return leaving
