import os
import subprocess
import sys

import pytest

from paceline import machine

GIB = 2**30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A machine with 64 cores and 256 GiB, whose cgroup files the test writes."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(
        os, "sysconf", {"SC_PHYS_PAGES": 256 * GIB // 4096, "SC_PAGE_SIZE": 4096}.get
    )

    def write(membership, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000"}, 4),
        ("0::/a/path/of/the/host", {"cpu.max": "300000 100000"}, 3),
        (
            "4:cpu,cpuacct:/",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cpus_are_capped_by_the_quota(host, membership, files, cpus):
    assert machine.granted_cpus(host(membership, files)) == cpus


@pytest.mark.parametrize(
    ("membership", "files", "gib"),
    [
        ("0::/", {"memory.max": str(2 * GIB)}, 2),
        ("0::/", {"memory.max": "max"}, 256),
        ("0::/a", {"memory.max": str(8 * GIB), "a/memory.high": str(3 * GIB)}, 3),
        ("7:memory:/", {"memory/memory.limit_in_bytes": str(4 * GIB)}, 4),
        ("7:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, 256),
    ],
)
def test_memory_is_capped_by_the_limit(host, membership, files, gib):
    assert machine.granted_memory_bytes(host(membership, files)) == gib * GIB


def test_without_cgroups_the_whole_machine_is_granted(host, tmp_path):
    assert machine.granted_cpus(tmp_path) == 64
    assert machine.granted_memory_bytes(tmp_path) == 256 * GIB


def test_the_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("PACELINE_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert machine.cache_dir() == tmp_path / "paceline"
    monkeypatch.setenv("PACELINE_CACHE_DIR", str(tmp_path / "chosen"))
    assert machine.cache_dir() == tmp_path / "chosen"


def test_the_default_folders_are_the_same_on_macos(tmp_path):
    program = (
        "import sys; sys.platform = 'darwin'\n"
        "from paceline import machine; print(machine.cache_dir(), machine.data_dir())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], env={"HOME": tmp_path})
    assert printed.decode() == f"{tmp_path}/.cache/paceline {tmp_path}/.local/share/paceline\n"
