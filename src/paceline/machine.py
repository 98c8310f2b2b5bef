"""What this process has really been granted, which in a container is less than the host has."""

import ctypes
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from platformdirs.unix import Unix

_ROOT = Path("/")
_M_ARENA_MAX = -8  # from glibc's malloc.h
_FOLDERS = Unix("paceline")  # on macOS too, since that is where users' files already are


def granted_cpus(root: Path = _ROOT) -> int:
    """The CPUs in the affinity mask, capped by any cgroup quota.

    A fractional quota rounds down: a thread that is throttled mid-step stalls all the others.
    """
    affinity = getattr(os, "sched_getaffinity", None)  # Linux only
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for group in _cgroups("cpu", root):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[1]:
            limits.append(quota[0] // quota[1])
    return max(1, min(limits))


def granted_memory_bytes(root: Path = _ROOT) -> int:
    """Physical memory, capped by any cgroup limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory", root):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(group / name)
    return min(limits)


def share_heaps() -> None:
    """Call this before threads start. glibc gives each a heap of its own, which keeps what it once
    needed, so a server's memory would creep up as its workers take turns."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 2)


def trim_heaps() -> None:
    """glibc keeps what has been freed for later use, until it is asked to give it back."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def allow_open_files(wanted: int) -> int:
    """Raise this process's limit towards `wanted`, and say how many of those it may open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if not 0 <= soft < wanted:  # "no limit" can be -1
        return wanted
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard % 2**63), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def cache_dir() -> Path:
    """Where to keep what can be made again. The folder may not exist yet."""
    if chosen := os.environ.get("PACELINE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return _FOLDERS.user_cache_path


def data_dir() -> Path:
    """Where to keep what cannot be made again. The folder may not exist yet."""
    return _FOLDERS.user_data_path


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folders, v1 and v2, and their ancestors, whose limits bind it too.

    The mount point is always among them, because a container sees its own group there whatever
    path the kernel reports.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """The limits in a cgroup file. "max" and "-1" mean no limit, and are left out."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
