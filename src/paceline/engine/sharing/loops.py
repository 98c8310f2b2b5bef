"""Runs several models' step loops as one, and swaps their weights.

`scheduling.sharing` makes every decision. All but the loading happens on the driver's thread.
"""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from paceline.engine.drafting.draft_model import DraftModel
from paceline.engine.driver import Driver
from paceline.engine.loop import StepLoop
from paceline.errors import LoadFailed, PacelineError
from paceline.machine import trim_heaps
from paceline.runners import Runner
from paceline.scheduling.sharing.residency import Residency, Swap, demand_of
from paceline.scheduling.sharing.turns import Turns, claim_of

Opened = tuple[Runner, DraftModel | None]

_log = logging.getLogger(__name__)


class Member(NamedTuple):
    """A model, as far as sharing goes."""

    shared: "SharedLoops"
    name: str
    size_bytes: int  # while it is loaded
    open: Callable[[], Opened]  # brings its weights into memory, which may take seconds
    starts_loaded: bool


class SharedLoops:
    """`add` each loop, and then `start`."""

    def __init__(self) -> None:
        self.driver = Driver()
        self._members: dict[StepLoop, Member] = {}
        self._turns: Turns[StepLoop] = Turns()
        self._uncharged: tuple[float, float] | None = None  # the latest step's start and end
        self._charged_at = time.monotonic()

    def add(self, member: Member, loop: StepLoop) -> None:
        self._members[loop] = member
        self._latest = loop
        if not member.starts_loaded:
            loop.unload()

    def start(self, bound_bytes: int) -> None:
        sizes = {loop: member.size_bytes for loop, member in self._members.items()}
        self._residency = Residency(bound_bytes, sizes, [loop for loop in sizes if loop.is_loaded])
        self.driver.start(self)

    @property
    def failed_steps_in_a_row(self) -> int:
        return max(loop.failed_steps_in_a_row for loop in self._members)

    def expected_seconds(self) -> float:
        return self._latest.expected_seconds()

    def wake(self) -> None:
        """Each loop is woken for its own turn."""

    def turn(self) -> bool:
        now = self._charge_waits()
        demands = {loop: it for loop in self._members if (it := demand_of(loop.scheduler))}
        if swap := self._residency.plan(demands, now):
            self._swap(swap)
        for loop in self._members:
            loop.scheduler.admits = loop not in self._residency.draining
        claims = {loop: claim_of(loop.scheduler) for loop in self._members if loop.is_loaded}
        while turn := self._turns.choose(claims, time.monotonic()):
            self._latest = loop = turn.model
            self._pause_all_but(loop)
            start = time.monotonic()
            loop.wake()
            if loop.turn(turn.most_seconds):
                self._uncharged = start, time.monotonic()
                self._turns.note(turn, *self._uncharged)
                self._residency.note_step(loop, *self._uncharged)
                return True
            del claims[loop]  # it has nothing to run until a message comes, such as a token mask
        self._pause_all_but(None)
        return False

    def close(self, error: PacelineError) -> None:
        for loop in self._members:
            loop.close(error)

    def _pause_all_but(self, chosen: StepLoop | None) -> None:
        for loop in self._members:
            if loop is not chosen:
                loop.pause()

    def _charge_waits(self) -> float:
        """Not as a step ends, but only now, when those who arrived during it have been added."""
        now = time.monotonic()
        for loop in self._members:
            if not loop.is_loaded:
                loop.sit_out("loading", self._charged_at, now)
            elif self._uncharged and loop is not self._latest:
                loop.sit_out("other_model", *self._uncharged)
        self._uncharged, self._charged_at = None, now
        return now

    def _swap(self, swap: Swap[StepLoop]) -> None:
        for loop in swap.unload:
            loop.unload()
        leaving = [self._members[loop].name for loop in swap.unload]
        load = partial(self._load, swap.load, leaving)
        threading.Thread(target=load, name="paceline-loader", daemon=True).start()

    def _load(self, loop: StepLoop, leaving: list[str]) -> None:
        """On a thread of its own, so that the models that stay keep running."""
        member, began = self._members[loop], time.monotonic()
        trim_heaps()
        try:
            opened = member.open()
        except Exception as error:
            known = isinstance(error, PacelineError | OSError)
            _log.error("%s could not be loaded: %s", member.name, error, exc_info=not known)
            self.driver.post(partial(self._on_failure, loop))
        else:
            seconds = time.monotonic() - began
            instead = f", in place of {', '.join(leaving)}" if leaving else ""
            _log.info("Loaded %s in %.2f s%s.", member.name, seconds, instead)
            self.driver.post(partial(self._on_loaded, loop, opened, seconds))

    def _on_loaded(self, loop: StepLoop, opened: Opened, seconds: float) -> None:
        self._residency.note_loaded(loop, seconds, self._charge_waits())
        loop.load(*opened)

    def _on_failure(self, loop: StepLoop) -> None:
        """The next request for it tries again, and the other models are not harmed."""
        self._residency.note_failed()
        loop.abort_all(LoadFailed(f"{self._members[loop].name} could not be loaded; see the log"))
