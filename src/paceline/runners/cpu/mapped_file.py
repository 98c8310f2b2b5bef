"""A file in memory that keeps the bytes it was verified with, whatever happens to the file.

Processes that map a file share one copy of it. But a write to the file would change their weights,
and truncating it would kill them. So the mapping is held under a lease: Linux makes a writer wait,
and tells us, and we move to a private copy before we let it in. Where no lease is to be had, the
copy is made at once.
"""

import mmap
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from paceline import _native
from paceline.errors import PacelineError
from paceline.runners.cpu.memory import Bytes, as_array


class MappedFile:
    def __init__(self, path: Path, verify: Callable[[Bytes], bool]) -> None:
        """Use `bytes` only if `intact`, and only within `in_use`."""
        self._path = path
        self._verify = verify
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._lock = threading.Lock()
        with self._lock:
            self._leased = _native.take_lease(self._descriptor, _watcher(os.getpid()).add(self))
            self.bytes = as_array(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ))
            self.intact = verify(self.bytes) if self._leased else self._copy()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Linux lets a writer in after 45 s, which a paused process misses: hence the checks."""
        with self._lock:
            self._require_intact()
            yield
            self._require_intact()

    def let_writer_in(self) -> None:
        with self._lock:
            self._copy_if_a_writer_came()

    def _require_intact(self) -> None:
        self._copy_if_a_writer_came()
        if not self.intact:
            raise PacelineError(f"{self._path} was overwritten while in use; launch again")

    def _copy_if_a_writer_came(self) -> None:
        if self._leased and not _native.holds_lease(self._descriptor):
            self._leased = self.intact = False  # as they must stay, should the copy fail
            self.intact = self._copy()
            _native.release_lease(self._descriptor)

    def _copy(self) -> bool:
        return _native.replace_with_copy(self.bytes, self._descriptor) and self._verify(self.bytes)


class _Watcher:
    """A thread that sleeps until a writer waits, so that an idle server makes way too."""

    def __init__(self) -> None:
        self._files: weakref.WeakSet[MappedFile] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="paceline-lease", daemon=True)
        # A thread can wait only for a signal that it blocks, and it starts with its maker's mask.
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG})
        self._thread.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)

    def add(self, file: MappedFile) -> int:
        """Returns the thread that the file's lease must signal."""
        with self._lock:
            self._files.add(file)
        return self._thread.native_id or 0

    def _watch(self) -> None:
        while signal.sigwait({signal.SIGURG}):
            self._let_writer_in()

    def _let_writer_in(self) -> None:
        with self._lock:
            files = list(self._files)
        for file in files:
            file.let_writer_in()


@cache
def _watcher(process_id: int) -> _Watcher:
    """One for each process, since a forked child has none of its parent's threads."""
    return _Watcher()
