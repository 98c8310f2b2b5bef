"""Tensors in safetensors files, read piece by piece as float32.

The safetensors library maps a file into the process, where its pages then count as our memory,
and cannot give bfloat16 to NumPy. The format is only a length, a JSON header and raw values, so
this module reads it with `pread` instead, and nothing stays behind.
"""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.errors import PacelineError
from paceline.models.files import opened

# NumPy has no bfloat16. It is the upper half of a float32, so we read it as an integer and shift.
STORED_AS: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}
_CHUNK_VALUES = 1 << 17  # small enough to be still in the CPU's cache when it is converted
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_ALL_ROWS = slice(None)


class WeightsFile:
    """A safetensors file, which any number of threads may read. It is open only meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with opened(path) as file:
            self._size_bytes = os.fstat(file.fileno()).st_size

    def tensors(self) -> dict[str, "Tensor"]:
        """Every tensor by name, after checking that the file really holds all their values."""
        header_bytes = int.from_bytes(self.read(0, 8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            if self.read(0, 8) == b"version ":
                raise PacelineError(f"{self.path} is a Git LFS pointer; run `git lfs pull` there")
            raise self._damaged("is not a safetensors file")
        try:
            header = json.loads(self.read(8, header_bytes))
            header.pop("__metadata__", None)
            return {name: self._tensor(entry, 8 + header_bytes) for name, entry in header.items()}
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise self._damaged("has a damaged header") from None

    def read(self, offset: int, size: int) -> bytes:
        with opened(self.path) as file:
            data = os.pread(file.fileno(), size, offset)
        if len(data) < size:
            raise self._damaged("is cut off")
        return data

    def _tensor(self, entry: dict[str, Any], base: int) -> "Tensor":
        dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
            raise ValueError("sizes and offsets must be whole numbers")
        if dtype in STORED_AS and end - begin != math.prod(shape) * STORED_AS[dtype].itemsize:
            raise ValueError("the shape does not fill the offsets")
        if base + end > self._size_bytes:
            raise self._damaged(f"is cut off after {self._size_bytes:,} bytes")
        return Tensor(self, base + begin, dtype, tuple(shape))

    def _damaged(self, how: str) -> PacelineError:
        # In the hub's cache the name is a link, and deleting only that would bring the fault back.
        stored = os.path.realpath(self.path)
        return PacelineError(f"{self.path.name} {how}; delete {stored} and download it again")


@dataclass(frozen=True, slots=True)
class Tensor:
    """Where a tensor's values lie. A matrix has one row for each of its outputs."""

    file: WeightsFile
    offset: int  # bytes from the start of the file
    dtype: str  # as the file names it
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * STORED_AS[self.dtype].itemsize

    def part(self, rows: range) -> "Tensor":
        """A matrix of adjacent rows, counted through every dimension but the last."""
        columns = self.shape[-1]
        skipped_bytes = rows.start * columns * STORED_AS[self.dtype].itemsize
        return Tensor(self.file, self.offset + skipped_bytes, self.dtype, (len(rows), columns))

    def read(self, rows: slice = _ALL_ROWS) -> NDArray[np.float32]:
        """Adjacent rows, in a new array."""
        start, stop, _ = rows.indices(self.shape[0])
        result = np.empty((max(stop - start, 0), *self.shape[1:]), np.float32)
        values = result.reshape(-1)
        first = start * math.prod(self.shape[1:])
        for done in range(0, values.size, _CHUNK_VALUES):
            chunk = values[done : done + _CHUNK_VALUES]
            self._convert(self.stored(first + done, chunk.size), chunk)
        return result

    def stored(self, first: int, count: int) -> bytes:
        """A run of values, counted across rows, as the file holds them."""
        value_bytes = STORED_AS[self.dtype].itemsize
        return self.file.read(self.offset + first * value_bytes, count * value_bytes)

    def not_numbers(self) -> PacelineError:
        """The error for a runner that finds NaN or infinity among the values."""
        return PacelineError(
            f"{self.file.path} holds weights that are NaN or infinite; download or export it again"
        )

    def _convert(self, data: bytes, out: NDArray[np.float32]) -> None:
        stored = np.frombuffer(data, STORED_AS[self.dtype])
        if self.dtype == "BF16":
            bits = out.view(np.uint32)
            bits[:] = stored
            bits <<= 16
        else:
            out[:] = stored
