"""One interface to a tensor's values, whichever file and number format hold them.

Files are read with `pread` and never mapped, because mapped pages would count as our memory.
"""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.errors import PacelineError
from paceline.models.files import damaged, opened

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

# NumPy has no bfloat16. It is the upper half of a float32, so we read it as an integer and shift.
FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}
_CHUNK_VALUES = 1 << 17  # small enough to be still in the CPU's cache when it is converted
_MAX_SKIPPED_BYTES = 1 << 14  # between two rows: reading this much costs less than another call
_ALL_ROWS = slice(None)


class Storage(ABC):
    """Rows of one width and one number format. Any number of threads may read them."""

    path: Path
    dtype: str
    row_bytes: int

    @abstractmethod
    def fetch(self, rows: Indices) -> Bytes:
        """These rows as [row][byte], in a new array."""


@dataclass(frozen=True)
class InFile(Storage):
    path: Path
    dtype: str
    row_bytes: int
    offset: int  # of the first row, in bytes

    def fetch(self, rows: Indices) -> Bytes:
        if not rows.size:
            return np.empty((0, self.row_bytes), np.uint8)
        first, span = int(rows.min()), int(np.ptp(rows)) + 1
        if span > 2 * rows.size and (span - rows.size) * self.row_bytes > _MAX_SKIPPED_BYTES:
            return self.runs(rows * self.row_bytes, self.row_bytes)
        whole = self.runs([first * self.row_bytes], span * self.row_bytes).reshape(span, -1)
        return whole if (np.diff(rows) == 1).all() else whole[rows - first]

    def runs(self, starts: Sequence[int] | Indices, size: int) -> Bytes:
        """`size` bytes from each start, counted from the first row."""
        result = np.empty((len(starts), size), np.uint8)
        with opened(self.path) as file:
            for start, run in zip(starts, result, strict=True):
                if os.preadv(file.fileno(), [run.data], self.offset + int(start)) < size:
                    raise damaged(self.path, "is cut off")
        return result


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """A matrix has one row for each of its outputs, and a vector one for each of its values."""

    storage: Storage
    shape: tuple[int, ...]
    order: range | Indices | None = None  # the storage's rows that it takes, if not all in turn

    @property
    def dtype(self) -> str:
        """One of `FLOAT_TYPES`, or ggml's name for a type that is stored in blocks."""
        return self.storage.dtype

    @property
    def size_bytes(self) -> int:
        return self.row_count * self.storage.row_bytes

    @property
    def row_count(self) -> int:
        """Counted through every dimension but the last."""
        return math.prod(self.shape[:-1] or self.shape)

    def part(self, rows: range | Indices) -> "Tensor":
        """Some of its rows, counted as in `row_count`."""
        return replace(self, shape=(len(rows), *self.shape[1:][-1:]), order=self._in_storage(rows))

    def read(self, rows: slice = _ALL_ROWS) -> Floats:
        """A slice of the first dimension, in a new array."""
        wanted = self._rows(rows)
        result = np.empty((len(range(self.shape[0])[rows]), *self.shape[1:]), np.float32)
        width = self.shape[-1] if len(self.shape) > 1 else 1
        values, step = result.reshape(-1, width), max(1, _CHUNK_VALUES // width)
        for at in range(0, len(wanted), step):
            decode(self.storage.fetch(wanted[at : at + step]), self.dtype, values[at : at + step])
        return result

    def stored_rows(self, rows: slice = _ALL_ROWS) -> Bytes:
        """What `read` would decode, as [row][byte]. Blocks are laid out as ggml has them."""
        return self.storage.fetch(self._rows(rows))

    def not_numbers(self) -> PacelineError:
        """The error for a runner that finds NaN or infinity among the values."""
        return PacelineError(
            f"{self.storage.path} holds weights that are NaN or infinite; "
            "download or export it again"
        )

    def _rows(self, rows: slice) -> Indices:
        each = math.prod(self.shape[1:-1])
        firsts = np.arange(*rows.indices(self.shape[0])) * each
        return as_indices(self._in_storage(np.add.outer(firsts, np.arange(each)).reshape(-1)))

    def _in_storage(self, rows: range | Indices) -> range | Indices:
        if self.order is None:
            return rows
        if isinstance(self.order, range):
            return self.order.start + self.order.step * as_indices(rows)
        return self.order[as_indices(rows)]


def computed(make: Callable[..., Floats], shape: tuple[int, ...], *given: Tensor) -> Tensor:
    """A small tensor that `make` gives from the values of others, whenever it is read."""
    return Tensor(_Computed(make, shape[-1] if len(shape) > 1 else 1, given), shape)


class _Computed(Storage):
    def __init__(self, make: Callable[..., Floats], width: int, given: Sequence[Tensor]) -> None:
        self._make, self._width, self._given = make, width, given
        self.path, self.dtype, self.row_bytes = given[0].storage.path, "F32", 4 * width

    def fetch(self, rows: Indices) -> Bytes:
        with np.errstate(all="ignore"):  # runners look for NaN and infinity
            values = self._make(*(tensor.read() for tensor in self._given))
        return values.reshape(-1, self._width)[rows].view(np.uint8)


def as_indices(rows: range | Indices) -> Indices:
    return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows


def decode(stored: Bytes, dtype: str, out: Floats) -> None:
    if dtype == "BF16":
        bits = out.view(np.uint32)
        bits[:] = stored.view(FLOAT_TYPES[dtype])
        bits <<= 16
    elif dtype in FLOAT_TYPES:
        out[:] = stored.view(FLOAT_TYPES[dtype])
    else:
        import gguf  # only here, to keep it out of other models' launches

        with np.errstate(all="ignore"):  # a damaged scale gives NaN, for which runners look
            out[:] = gguf.dequantize(stored, gguf.GGMLQuantizationType[dtype])
