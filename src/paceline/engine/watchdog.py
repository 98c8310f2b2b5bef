"""Notices a step that does not end."""

import threading
import time
from collections.abc import Callable

STALL_SECONDS = 30.0
STALL_FACTOR = 20  # times what the step should take, for models whose steps are slow by nature
GIVE_UP_FACTOR = 10  # times either of those
_TICK_SECONDS = 0.25


class Watchdog:
    """It counts its own ticks, and does not read a clock. While the whole process stands still,
    as after Ctrl-Z or in a frozen container, a clock runs on, but nothing ticks."""

    def __init__(
        self, expected_seconds: Callable[[], float], give_up: Callable[[str], None]
    ) -> None:
        self._expected_seconds = expected_seconds
        self._give_up = give_up
        self._ticks = [0]  # a new list for each step, so that a late tick counts against the old
        self._busy = threading.Event()
        self._closed = False
        threading.Thread(target=self._watch, name="paceline-watchdog", daemon=True).start()

    def restart(self, busy: bool) -> None:
        """The engine calls this between steps. While it is not `busy`, the watchdog sleeps."""
        self._ticks = [0]
        if not busy:
            self._busy.clear()
        elif not self._busy.is_set():
            self._busy.set()

    def stall(self, factor: float = 1) -> str | None:
        """What to tell people if the present step has taken far longer than it should."""
        seconds = self._ticks[0] * _TICK_SECONDS
        if seconds < factor * max(STALL_SECONDS, STALL_FACTOR * self._expected_seconds()):
            return None
        return f"the engine has made no progress for {seconds:.0f} s"

    def close(self) -> None:
        self._closed = True
        self.restart(busy=True)

    def _watch(self) -> None:
        while self._busy.wait() and not self._closed:
            ticks = self._ticks
            time.sleep(_TICK_SECONDS)
            ticks[0] += self._busy.is_set()
            if reason := self.stall(GIVE_UP_FACTOR):
                self._give_up(reason)
