"""Keeps packed weights on disk, so that only a model's first launch has to pack them.

A file is named after the hash of its contents, which every launch checks.
"""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from xxhash import xxh3_128

from paceline._native import FORMAT_VERSION
from paceline.disk import replacing, writing
from paceline.errors import DiskTrouble
from paceline.runners.cpu.mapped_file import MappedFile
from paceline.runners.cpu.memory import Bytes

_HASHED_PIECE_BYTES = 1 << 24

_log = logging.getLogger(__name__)


class Packed(NamedTuple):
    bytes: Bytes
    in_use: Callable[[], AbstractContextManager[None]] = nullcontext  # must surround every step


def cached(
    folder: Path, quantization: str, size: int, pack: Callable[[], Bytes], threads: int
) -> Packed:
    """The `size` bytes that `pack` makes. A cache that fails is done without."""
    pack = cache(pack)

    def name_for(data: Bytes) -> str:
        return f"{quantization}-v{FORMAT_VERSION}-{_hash(data, threads)}.bin"

    def has_contents(path: Path, data: Bytes) -> bool:
        return path.name == name_for(data)

    def find() -> Packed | None:
        for path in folder.glob(f"{quantization}-v{FORMAT_VERSION}-*.bin"):
            if path.stat().st_size == size:
                file = MappedFile(path, partial(has_contents, path))
                if file.intact:
                    return Packed(file.bytes, file.in_use)
        return None

    try:
        with writing(folder):
            if found := find():
                return found
            with FileLock(folder / "lock"):  # of servers that start together, one packs
                if found := find():
                    return found
                for unusable in folder.glob(f"*{quantization}-*"):
                    _log.warning("%s is damaged or outdated, so it is made again", unusable)
                    unusable.unlink()
                with replacing(folder / name_for(pack())) as file:
                    file.write(pack().data)
                pack.cache_clear()  # or the weights would be in memory twice
                if found := find():
                    return found
    except DiskTrouble as error:
        _log.warning(
            "%s, so each launch packs the weights again; PACELINE_CACHE_DIR chooses another folder",
            error,
        )
    return Packed(pack())


def _hash(data: Bytes, threads: int) -> str:
    """The hash of its pieces' hashes, so that threads can share the work."""
    pieces = (data[at:][:_HASHED_PIECE_BYTES] for at in range(0, data.size, _HASHED_PIECE_BYTES))
    with ThreadPoolExecutor(threads) as pool:
        digests = pool.map(lambda piece: xxh3_128(piece.data).digest(), pieces)
        return xxh3_128(b"".join(digests)).hexdigest()
