"""A job's input. It is read once to be checked and counted, and again as the job runs."""

import hashlib
import reprlib
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from paceline.errors import PacelineError
from paceline.jobs.rows import JobRow


class Source:
    """Keeps sixteen bytes for each row while it checks them, and none of their text.

    `recipe` is whatever, beside the file, decides which rows `read` makes of it.
    """

    def __init__(self, path: Path, read: Callable[[], Iterator[JobRow]], recipe: str = "") -> None:
        require_file(path)
        self.path = path
        self._read = read
        self._stamp = self._present_stamp()
        ids, first_problem, usable = array("Q"), None, False
        for row in read():
            key = str(row.id).encode(errors="surrogatepass")
            ids.append(int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()))
            usable |= not row.problem
            first_problem = first_problem or f"line {row.line}: {row.problem}"
        if not usable:
            cause = f"; {first_problem}" if first_problem else ""
            raise PacelineError(f"{path.name} has no row to run{cause}")
        self.count = len(ids)
        self._repeats = _repeats(ids)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(recipe.encode(errors="surrogatepass"))
        self.digest = digest.hexdigest()[:16]

    def rows(self) -> Iterator[JobRow]:
        for row in self._read():
            self._check_unchanged()
            if self._repeats[row.number - 1]:
                row.problem = f"custom_id {reprlib.repr(row.id)} is already an earlier row's"
                row.id = None
            yield row
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if self._present_stamp() != self._stamp:
            raise PacelineError(f"{self.path} was changed while its job was running")

    def _present_stamp(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns


def require_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise PacelineError(f"{path} must be a regular file, since a job reads its input twice")


def _repeats(ids: "array[int]") -> bytes:
    """For each id, whether an earlier one equals it."""
    hashes = np.frombuffer(ids, np.uint64)
    order = hashes.argsort(kind="stable")
    hashes.sort()
    repeated = np.zeros(len(ids), bool)
    repeated[order[1:][hashes[1:] == hashes[:-1]]] = True
    return repeated.tobytes()
