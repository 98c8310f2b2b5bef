"""Ways to hold a process still, and to see which addresses it and its children call."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest

from tests.serving import wait_until

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


def traced(calls):
    """What to put before a command. The process that this starts is still the command's own."""
    options = ["-DD", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", "connect,sendto", "-o", str(calls)]
    return ["strace", *options] if shutil.which("strace") else []


def assert_only_loopback(calls):
    text = Path(calls).read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', text))
    assert addresses and addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert "htons(53)" not in text  # a resolver on loopback would pass the question on


def freeze(process):
    """Return once every thread has stopped, which under strace is some time after the signal."""

    def has_stopped():
        with contextlib.suppress(OSError):  # a thread may end meanwhile
            threads = Path(f"/proc/{process.pid}/task").glob("*/status")
            return all(re.search(r"State:\s[Tt]", each.read_text()) for each in threads)

    process.suspend()
    wait_until(has_stopped)
