"""Writes a file whole or not at all, and by one writer at a time."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from paceline.errors import DiskTrouble, InUse


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Raise any `OSError` as a `DiskTrouble` that names `path`."""
    try:
        yield
    except OSError as error:
        raise DiskTrouble(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on the disk.

    Missing folders are made, and a link or a mode is kept. The draft's name is fixed, so that what
    a crash leaves is reused instead of piling up; two writers therefore take turns.
    """
    with writing(path):
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            with path.open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{target.name}.paceline-partial")
        with open_locked(draft, wait=True) as locked:
            try:
                locked.truncate(0)
                with open(locked.fileno(), "wb", closefd=False) as buffered:
                    yield buffered
                os.fsync(locked.fileno())
                with suppress(FileNotFoundError):
                    shutil.copymode(target, draft)
            except BaseException:
                draft.unlink(missing_ok=True)
                raise
            draft.replace(target)
        sync_folder(target.parent)


def open_locked(path: Path, wait: bool = False) -> BinaryIO:
    """Open a file to read and append to, making it if need be. The lock ends when it is closed.

    This locks the data itself. Where a separate lock file will do, use `filelock`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            file.close()
            raise InUse(f"another process is writing {path}; wait for it, or stop it") from None
        with suppress(FileNotFoundError):  # its last holder may have renamed or removed it
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()


def sync_folder(folder: Path) -> None:
    """A new name is safe from a power cut only once its folder has been written."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
