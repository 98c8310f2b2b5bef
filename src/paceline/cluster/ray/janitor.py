"""A process that clears up after a local Ray, however its driver ends, even by `kill -9`.

It reads process ids until the driver's pipe closes. Then it ends them, and removes Ray's folder.
Ray itself leaves its logs, and agents that outlive the driver by a minute.
"""

import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil

_TIMEOUT_SECONDS = 10


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals all at once
    processes = []  # each knows when it started, so a later holder of its id is safe
    for line in sys.stdin:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(line)))
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)
    shutil.rmtree(folder, ignore_errors=True)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


if __name__ == "__main__":
    main(sys.argv[1])
