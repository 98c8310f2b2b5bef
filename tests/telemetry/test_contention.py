import os
import subprocess
import sys
import time

import pytest

from paceline.telemetry.contention import Contention


def test_the_share_is_the_wait_that_others_caused_and_the_steal(tmp_path):
    (tmp_path / "thread-self").mkdir()
    ticks = os.sysconf("SC_CLK_TCK")

    def at(now, ran, queued, machine, stolen):
        (tmp_path / "thread-self/schedstat").write_text(f"{ran * 10**9} {queued * 10**9} 7\n")
        (tmp_path / "stat").write_text(f"cpu  {machine * ticks} 0 0 9 9 0 0 {stolen * ticks} 0 0\n")
        watch.sample(now)

    assert Contention(tmp_path).share_since(0) is None  # as on a system with no such files
    (tmp_path / "thread-self/schedstat").touch()
    watch = Contention(tmp_path)
    at(0, 0, 0, 0, 0)
    assert watch.share_since(0) is None
    at(100, 30, 70, 200, 0)
    assert watch.share_since(0) == 0.7
    at(200, 90, 70, 300, 50)
    assert watch.share_since(100) == pytest.approx(1 / 3, abs=0.001)
    at(300, 100, 80, 300, 50)  # it waited, but for nobody else
    assert watch.share_since(200) == 0


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/schedstat"), reason="Linux tells this")
def test_real_processes_on_the_same_cpu_are_seen():
    allowed, watch = os.sched_getaffinity(0), Contention()
    os.sched_setaffinity(0, [min(allowed)])
    rivals = [subprocess.Popen([sys.executable, "-S", "-c", "while True: 0"]) for _ in range(2)]
    try:
        while (share := watch.share_since(0)) is None:
            watch.sample(time.monotonic())
    finally:
        os.sched_setaffinity(0, allowed)
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert share > 0.4
