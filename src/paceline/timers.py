"""Time limits for an event loop, which do not run down while the whole process stands still.

After Ctrl-Z or in a frozen container the clock runs on, so a limit that read it would fail every
client at once. These count their own ticks instead, and a pause of any length is one tick.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

_TICKS = 30


class Timer:
    """Calls `on_expiry` after `seconds`. Its owner may put that off by raising `seconds_left`.

    A `sleepy` one is never put off. Each tick is half of what is left, so it seldom wakes the loop.
    """

    def __init__(
        self, seconds: float, on_expiry: Callable[[], object], sleepy: bool = False
    ) -> None:
        self.seconds_left = seconds
        self._shortest_tick = seconds / _TICKS
        self._on_expiry = on_expiry
        self._sleepy = sleepy
        self._wait()

    def cancel(self) -> None:
        self._handle.cancel()

    def _wait(self) -> None:
        seconds = max(self._shortest_tick, self.seconds_left / 2 if self._sleepy else 0)
        self._handle = asyncio.get_running_loop().call_later(seconds, self._tick, seconds)

    def _tick(self, seconds: float) -> None:
        self.seconds_left -= seconds
        if self.seconds_left <= 0:
            self._on_expiry()
        else:
            self._wait()


@asynccontextmanager
async def timeout(seconds: float) -> AsyncIterator[None]:
    """`asyncio.timeout`, on a `Timer`."""
    async with asyncio.timeout(None) as limit:
        timer = Timer(seconds, lambda: limit.reschedule(0))
        try:
            yield
        finally:
            timer.cancel()
