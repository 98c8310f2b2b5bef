"""How much of the CPU that steps wanted went to other processes. Only Linux tells.

A thread loses the CPU in two ways: it waits in the kernel's run queue, or a hypervisor runs another
guest, which is called steal.
"""

import os
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

_PERIOD_SECONDS = 0.5  # reading a file lets go of the GIL, which a step should seldom do
_MOST_PERIODS = 4000
_PROC = Path("/proc")


class _Counters(NamedTuple):
    """In seconds, since some time in the past."""

    ran: float  # this thread
    queued: float  # this thread, for a CPU
    process: float  # on all of this process's threads
    machine: float  # on all CPUs
    stolen: float  # from all CPUs


class _Period(NamedTuple):
    end: float
    wanted: float
    taken: float


class Contention:
    """The thread that runs the steps calls `sample`. Any thread may call `share_since`."""

    def __init__(self, proc: Path = _PROC) -> None:
        self._proc = proc
        self._is_told = (proc / "thread-self/schedstat").exists()
        self._latest: _Counters | None = None
        self._due = 0.0
        self._periods: deque[_Period] = deque(maxlen=_MOST_PERIODS)

    def sample(self, now: float) -> None:
        if now < self._due or not self._is_told:
            return
        before, self._latest, self._due = self._latest, self._read(), now + _PERIOD_SECONDS
        if before:
            spent = _Counters(*(b - a for a, b in zip(before, self._latest, strict=True)))
            # A wait behind the server's own threads is not the fault of another process.
            queued = min(spent.queued, max(0.0, spent.machine - spent.process))
            stolen = spent.ran * spent.stolen / spent.machine if spent.machine else 0.0
            self._periods.append(_Period(now, spent.ran + spent.queued + stolen, queued + stolen))

    def share_since(self, since: float) -> float | None:
        """None if steps ran too briefly to tell: the machine's counters tick only every 10 ms."""
        periods = [period for period in self._periods.copy() if period.end > since]
        wanted = sum(period.wanted for period in periods)
        if wanted < _PERIOD_SECONDS / 2:
            return None
        return round(sum(period.taken for period in periods) / wanted, 3)

    def _read(self) -> _Counters:
        ran_ns, queued_ns = map(
            int, (self._proc / "thread-self/schedstat").read_bytes().split()[:2]
        )
        ticks = (self._proc / "stat").read_bytes().split(maxsplit=9)[1:9]
        user, nice, system, _idle, _iowait, irq, softirq, steal = (
            int(count) / os.sysconf("SC_CLK_TCK") for count in ticks
        )
        machine = user + nice + system + irq + softirq
        return _Counters(ran_ns / 1e9, queued_ns / 1e9, time.process_time(), machine, steal)
