"""Makes SIGTERM end a container's first process, as it ends any other.

Linux drops a signal that is sent to PID 1, unless the process has a handler for it.
"""

import os
import signal
import threading
from typing import NoReturn


def exit_on_sigterm() -> None:
    """Holds until a command sets a handler of its own, as `serve` does to drain."""
    # A handler in Python waits for the main thread, which a download can keep in native code for
    # minutes. The signal's number is written to this pipe at once, so another thread can act.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    signal.signal(signal.SIGTERM, _exit)
    threading.Thread(target=_watch, args=[reader], name="paceline-sigterm", daemon=True).start()


def _watch(reader: int) -> None:
    while True:
        (number,) = os.read(reader, 1)
        if signal.getsignal(number) is _exit:
            _exit()


def _exit(*_: object) -> NoReturn:
    """Nothing needs tidying, since every file that we write can survive a kill."""
    os._exit(128 + signal.SIGTERM)
