"""A cache folder for each checkpoint, which goes when the checkpoint does."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from xxhash import xxh3_128_hexdigest

from paceline.disk import replacing, writing
from paceline.errors import DiskTrouble
from paceline.machine import cache_dir

Stamps = dict[str, str | None]
"""By path: a text that changes when the file does, or None if there is no such file."""

_UNUSED_SECONDS = 30 * 24 * 3600
_STAMPS_FILE = "stamps.json"
# Nothing else is ever removed: the cache may have been put in a folder that has other uses.
_ENTRY_NAME = re.compile(r"[0-9a-f]{16}-([0-9a-f]{32}|int8|none)")


@dataclass(frozen=True, slots=True)
class Entry:
    """What has been made from one checkpoint."""

    folder: Path
    weight_files: list[Path]  # of the checkpoint, which may have gone since
    size_bytes: int
    quantizations: list[str]  # in which the weights are packed


def stamps(paths: Iterable[Path]) -> Stamps:
    return {str(path.absolute()): _stamp(path) for path in paths}


def are_current(taken: Stamps) -> bool:
    return stamps(map(Path, taken)) == taken


def open_entry(origin: Path, key: str, checkpoint: Stamps) -> Path:
    """The folder for one version of the weights from `origin`. It may not be writable."""
    root = _root()
    prefix = hashlib.sha256(os.fsencode(origin.resolve())).hexdigest()[:16]
    entry = root / f"{prefix}-{key[:32]}"
    with suppress(OSError), FileLock(root / "lock"):
        for other in root.iterdir():
            is_other_entry = other != entry and _ENTRY_NAME.fullmatch(other.name)
            if is_other_entry and (other.name.startswith(prefix) or not _is_wanted(other)):
                shutil.rmtree(other, ignore_errors=True)  # a running server keeps its open file
        entry.mkdir(exist_ok=True)
        (entry / _STAMPS_FILE).write_text(json.dumps(checkpoint))  # its date is the last use
    return entry


def entries() -> list[Entry]:
    """One that cannot be read is left out. The next launch removes it, if it is this user's."""
    found = []
    for folder in sorted(_root().glob("*")):
        if not _ENTRY_NAME.fullmatch(folder.name):
            continue
        with suppress(OSError, ValueError, TypeError):
            paths = [Path(path) for path in json.loads((folder / _STAMPS_FILE).read_bytes())]
            size_bytes = sum(path.stat().st_size for path in folder.iterdir())
            packed = sorted({path.name.partition("-")[0] for path in folder.glob("[!.]*.bin")})
            if paths:
                found.append(Entry(folder, paths, size_bytes, packed))
    return found


def remove_entry(entry: Entry) -> None:
    """A running server keeps its open file."""
    with writing(entry.folder), FileLock(_root() / "lock"):
        shutil.rmtree(entry.folder)


def remembered(path: Path, make: Callable[[], Any]) -> Any:
    """JSON data that takes long to make, kept at `path` after its hash, if that can be written."""
    with suppress(OSError):
        digest, _, text = path.read_bytes().partition(b"\n")
        if digest == xxh3_128_hexdigest(text).encode():
            return json.loads(text)
    value = make()
    text = json.dumps(value).encode()
    with suppress(DiskTrouble), replacing(path) as file:
        file.write(xxh3_128_hexdigest(text).encode() + b"\n" + text)
    return value


def _root() -> Path:
    return cache_dir() / "weights"


def _is_wanted(entry: Path) -> bool:
    """Whether it was used lately, and its checkpoint is still as it was."""
    path = entry / _STAMPS_FILE
    try:
        recent = time.time() - path.stat().st_mtime < _UNUSED_SECONDS
        return recent and are_current(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):  # damaged, or of an older layout
        return False
    except OSError:  # another user's
        return True


def _stamp(path: Path) -> str | None:
    try:
        status = path.stat()
    except OSError:
        return None
    # Unlike the modification time, the change time cannot be set back by `cp -p` or an archive.
    return f"{os.path.realpath(path)} {status.st_size} {status.st_ctime_ns}"
