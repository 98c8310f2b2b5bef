"""Keeps packed weights on disk, so that only a model's first launch has to pack them."""

import fcntl
import hashlib
import logging
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from paceline import _native
from paceline.machine import cache_dir
from paceline.models import Model
from paceline.runners.cpu.memory import Bytes, map_file

_log = logging.getLogger(__name__)


def cached(model: Model, quantization: str, size: int, pack: Callable[[], Bytes]) -> Bytes:
    """The `size` bytes that `pack` makes of this checkpoint. A cache that fails is done without."""
    pack = cache(pack)
    source = hashlib.sha256(os.fsencode(model.folder.resolve())).hexdigest()[:16]
    home = cache_dir() / "weights" / f"{source}-{quantization}"
    path = home / f"{model.checkpoint.fingerprint}-v{_native.FORMAT_VERSION}.bin"
    try:
        if not _is_whole(path, size):
            home.mkdir(parents=True, exist_ok=True)
            with (home / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # of servers that start together, one packs
                if not _is_whole(path, size):
                    _replace_contents(path, pack())
        return map_file(path)
    except OSError as error:
        _log.warning(
            "cannot keep packed weights in %s (%s), so each launch packs them again; "
            "PACELINE_CACHE_DIR chooses another folder",
            home,
            error.strerror,
        )
        return pack()


def _is_whole(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _replace_contents(path: Path, data: Bytes) -> None:
    """Make `path` its folder's only weights. After a crash it is either whole or absent."""
    for outdated in path.parent.glob("*.bin"):
        outdated.unlink()
    partial = path.with_name("partial")
    try:
        with partial.open("wb") as file:
            file.write(data.data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
