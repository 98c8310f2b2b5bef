"""The one thread that runs steps, for one model or for several, and the messages that reach it."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from queue import SimpleQueue
from typing import Protocol

from paceline.engine.watchdog import Watchdog
from paceline.errors import PacelineError, Unavailable

FAILED_STEPS_TO_GIVE_UP = 20

_FORKED = (
    "the model was loaded before this process was forked, and its threads did not come along; "
    "load it in the child process, or use multiprocessing's spawn method"
)

_log = logging.getLogger(__name__)
_never_freed: list["Driver"] = []


class Driven(Protocol):
    """One model's step loop, or those of several as one."""

    @property
    def failed_steps_in_a_row(self) -> int: ...

    def wake(self) -> None:
        """The thread has been idle, or at other work, until now."""

    def turn(self) -> bool:
        """Run one step, if there is one to run."""

    def expected_seconds(self) -> float:
        """What the latest step should take."""

    def close(self, error: PacelineError) -> None: ...


class Driver:
    """Any thread may call any method, and none but `close` waits for a step."""

    def __init__(self) -> None:
        self.failure: Future[str] = Future()  # says why, if the thread stops for good unasked
        self.refusal: str | None = None  # why no more requests are taken
        # Reentrant, because the garbage collector can close an engine from inside any thread.
        self.admission = threading.RLock()
        self._messages: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.post: Callable[[Callable[[], None]], None] = self._messages.put  # runs between steps
        self.at_end: list[Callable[[], None]] = []
        self._pid = os.getpid()

    def start(self, driven: Driven) -> None:
        self._driven = driven
        self._watchdog = Watchdog(driven.expected_seconds, self._give_up)
        self._thread = threading.Thread(target=self._serve, name="paceline-engine", daemon=True)
        self._thread.start()

    def check_process(self) -> None:
        """Raise in a forked child, where anything that waits for another thread would hang."""
        if os.getpid() != self._pid:
            raise Unavailable(_FORKED)

    def stall(self) -> str | None:
        """What to tell people if the present step has taken far longer than it should."""
        return self._watchdog.stall()

    def refuse_more(self, reason: str) -> None:
        """Take no more requests. Those that are open carry on."""
        with self.admission:
            self.refusal = self.refusal or reason

    def close(self) -> None:
        """End the open requests and free the models, once the present step is over."""
        if os.getpid() != self._pid:
            _never_freed.append(self)  # that would wait for threads that only the parent has
            return
        self.refuse_more("the model has been closed")
        self._messages.put(None)
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            if self.stall():
                return
            self._thread.join(0.1)

    def _give_up(self, reason: str) -> None:
        """Only a new process can mend this, so whoever owns the engine is told to end."""
        self.refuse_more(reason)
        with contextlib.suppress(InvalidStateError):
            self.failure.set_result(reason)

    def _serve(self) -> None:
        try:
            self._run_until_closed()
        except BaseException:  # a panic in a Rust library is no `Exception`
            _log.exception("The engine has stopped because of a bug.")
            self._give_up("the engine has stopped because of a bug; see the log")
        self._turn_away_the_unread()
        self._driven.close(Unavailable(self.refusal))
        self._watchdog.close()
        for call in self.at_end:
            call()

    def _run_until_closed(self) -> None:
        busy = False
        while (failures := self._driven.failed_steps_in_a_row) < FAILED_STEPS_TO_GIVE_UP:
            while not (busy and self._messages.empty()):
                self._watchdog.restart(busy)
                message = self._messages.get()  # an idle engine sleeps here, with no timeout
                if message is None:
                    return
                if not busy:
                    self._driven.wake()
                message()
                busy = True
            self._watchdog.restart(busy)
            busy = self._driven.turn()
        self._give_up(f"the last {failures} steps failed; see the log")

    def _turn_away_the_unread(self) -> None:
        """Requests that were accepted during the fatal step are owed an ending too."""
        while not self._messages.empty():
            message = self._messages.get()
            if message is not None:
                with contextlib.suppress(Exception):
                    message()
