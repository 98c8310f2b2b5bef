"""A GGUF file's header: its metadata, and where each tensor lies.

The file comes from a stranger, so each count is checked before anything of that size is made. The
`gguf` package has a reader too, which trusts the counts, and takes many seconds over a vocabulary.
"""

import math
import struct
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from xxhash import xxh3_128

from paceline.models.weights.tensors import InFile, Tensor

MAX_HEADER_BYTES = 64 * 2**20  # Gemma 4's has 15 MiB
MAX_KEYS = 16_384
MAX_TENSORS = 16_384
MAX_STRINGS = 2_000_000  # in all arrays together; Gemma 4's tokens and merges are 777,000

_MAX_NAME_BYTES = 65_535  # the format's own limit
_MAX_DIMENSIONS = 4
_READ_BYTES = 2**20
_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    GGUFValueType[name]: np.dtype(name.lower()).newbyteorder("<")
    for name in GGUFValueType.__members__.keys() - {"STRING", "ARRAY"}
}


class BadHeader(Exception):
    """Its text says what is wrong, and follows the file's name."""


class Damaged(BadHeader):
    """Another download may mend it."""


@dataclass(frozen=True, slots=True)
class Strings:
    """An array of strings, which stays in the header's bytes until it is asked for."""

    data: bytearray
    bounds: "array[int]"  # where each string's length stands, and where the last string ends

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def sizes_bytes(self) -> np.ndarray:
        return np.diff(self.bounds) - _LENGTH.size

    def __iter__(self) -> Iterator[str]:
        data, skipped = self.data, _LENGTH.size
        return (data[a + skipped : b].decode("utf-8", "replace") for a, b in pairwise(self.bounds))


@dataclass(frozen=True, slots=True)
class Header:
    metadata: dict[str, Any]  # an array is `Strings`, or NumPy's
    tensors: dict[str, Tensor]
    digest: bytes


def read_header(path: Path, read: Callable[[int], bytes], size_bytes: int) -> Header:
    """`read` gives the next bytes of the file, about as many as it is asked for."""
    reader = _Reader(read, size_bytes)
    _check_format(reader)
    tensor_count = reader.count(MAX_TENSORS, "tensors")
    metadata = _unique([reader.entry() for _ in range(reader.count(MAX_KEYS, "metadata keys"))])
    places = _unique([reader.tensor() for _ in range(tensor_count)])
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise Damaged("has a general.alignment that is no power of two")
    start, end, tensors = reader.at + -reader.at % alignment, 0, {}
    for name, place in sorted(places.items(), key=lambda item: item[1].offset):
        if place.offset < end or place.offset % alignment:
            raise Damaged(f"has a wrong offset for {shown(name)}")
        end = place.offset + place.size_bytes
        if start + end > size_bytes:
            raise Damaged(f"is cut off after {size_bytes:,} bytes")
        row_bytes = place.size_bytes // math.prod(place.shape[:-1] or place.shape)
        storage = InFile(path, place.dtype, row_bytes, start + place.offset)
        tensors[name] = Tensor(storage, place.shape)
    return Header(metadata, tensors, xxh3_128(memoryview(reader.data)[: reader.at]).digest())


def shown(text: str) -> str:
    """Text from the file, made fit for an error of one line."""
    escaped = repr(text[:80])[1:-1]
    return escaped if len(text) <= 80 else escaped + "..."


@dataclass(frozen=True, slots=True)
class _Place:
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the end of the header
    size_bytes: int


class _Reader:
    def __init__(self, read: Callable[[int], bytes], size_bytes: int) -> None:
        self._read, self._size_bytes = read, size_bytes
        self._strings_left = MAX_STRINGS
        self.data, self.at = bytearray(), 0

    def take(self, size: int) -> bytearray:
        self.at += size
        self._read_to(self.at)
        return self.data[self.at - size : self.at]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, most: int, of: str) -> int:
        if (count := self.integer(8)) > most:
            raise Damaged(f"claims {count:,} {of}, and the limit is {most:,}")
        return count

    def entry(self) -> tuple[str, Any]:
        key, kind = self._name(), self.integer(4)
        if kind == GGUFValueType.STRING:
            return key, self.take(self.integer(8)).decode(errors="replace")
        if kind != GGUFValueType.ARRAY:
            (number,) = self._numbers(key, kind, 1)
            # By way of its shortest decimals, a float32 is again what the config said: 1e-05.
            return key, float(str(number)) if number.dtype.kind == "f" else number.item()
        kind, count = self.integer(4), self.integer(8)
        if kind == GGUFValueType.STRING:
            return key, self._strings(count)
        return key, self._numbers(key, kind, count)

    def tensor(self) -> tuple[str, _Place]:
        name, dimensions = self._name(), self.integer(4)
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise Damaged(f"gives {shown(name)} {dimensions:,} dimensions")
        shape = tuple(reversed([self.integer(8) for _ in range(dimensions)]))
        kind, offset = self.integer(4), self.integer(8)
        if kind not in GGML_QUANT_SIZES:
            raise BadHeader(
                f"stores {shown(name)} in ggml's type {kind}, which is not supported; "
                "use a file in another quantization, such as Q4_K_M"
            )
        dtype = GGMLQuantizationType(kind)
        block_values, block_bytes = GGML_QUANT_SIZES[dtype]
        if 0 in shape or shape[-1] % block_values:
            raise Damaged(f"gives {shown(name)} the shape {list(shape)} in {dtype.name}")
        size_bytes = math.prod(shape) // block_values * block_bytes
        return name, _Place(dtype.name, shape, offset, size_bytes)

    def _name(self) -> str:
        return self.take(self.count(_MAX_NAME_BYTES, "bytes for a name")).decode(errors="replace")

    def _numbers(self, key: str, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise Damaged(f"gives {shown(key)} the unknown type {kind}")
        dtype = _NUMBERS[GGUFValueType(kind)]
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> Strings:
        self._strings_left -= count
        if self._strings_left < 0:
            raise Damaged(f"claims more strings than the limit of {MAX_STRINGS:,}")
        # Most of a header's time is spent in this loop, so it only steps from length to length.
        data, at, bounds = self.data, self.at, array("i")
        length_at, note, last = _LENGTH.unpack_from, bounds.append, -1
        for _ in range(count):
            if at > last:
                self._read_to(at + 8)
                last = len(data) - 8
            note(at)
            at += 8 + length_at(data, at)[0]
        self._read_to(at)
        note(at)
        self.at = at
        return Strings(data, bounds)

    def _read_to(self, end: int) -> None:
        if end > MAX_HEADER_BYTES:
            raise Damaged(f"claims a header of more than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        while len(self.data) < end:
            if end > self._size_bytes or not (more := self._read(_READ_BYTES)):
                raise Damaged(f"is cut off after {self._size_bytes:,} bytes")
            self.data += more


def _check_format(reader: _Reader) -> None:
    magic, version = reader.take(4), reader.take(4)
    if magic + version == b"version ":
        raise BadHeader("is a Git LFS pointer; run `git lfs pull` there")
    if magic != b"GGUF":
        raise Damaged("is not a GGUF file")
    if int.from_bytes(version, "big") in (2, 3):
        raise BadHeader("is for big-endian machines; use the usual file")
    if (number := int.from_bytes(version, "little")) not in (2, 3):
        raise BadHeader(f"is of GGUF version {number}, and only 2 and 3 are supported")


def _unique(items: list[tuple[str, Any]]) -> dict[str, Any]:
    by_name = {}
    for name, item in items:
        if name in by_name:
            raise Damaged(f"has {shown(name)} twice")
        by_name[name] = item
    return by_name
