"""The tensors of a safetensors file: a length, a JSON header, and raw values.

The safetensors library maps a file into the process, and cannot give bfloat16 to NumPy.
"""

import json
import math
import os
from pathlib import Path
from typing import Any

from paceline.errors import PacelineError
from paceline.models.files import damaged, opened
from paceline.models.weights.tensors import InFile, Tensor

_VALUE_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "U8": 1}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Every tensor by name, after checking that the file really holds all their values."""
    with opened(path) as file:
        size_bytes, start = os.fstat(file.fileno()).st_size, file.read(8)
        header_bytes = int.from_bytes(start, "little")
        if start == b"version ":
            raise PacelineError(f"{path} is a Git LFS pointer; run `git lfs pull` there")
        if header_bytes > _MAX_HEADER_BYTES:
            raise damaged(path, "is not a safetensors file")
        if 8 + header_bytes > size_bytes:
            raise damaged(path, "is cut off")
        text = file.read(header_bytes)
    try:
        header = json.loads(text)
        header.pop("__metadata__", None)
        return {
            name: _tensor(path, entry, 8 + header_bytes, size_bytes)
            for name, entry in header.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise damaged(path, "has a damaged header") from None


def _tensor(path: Path, entry: dict[str, Any], base: int, size_bytes: int) -> Tensor:
    dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
        raise ValueError("sizes and offsets must be whole numbers")
    value_bytes = _VALUE_BYTES.get(dtype, 0)  # a tensor of any other type is never read
    if value_bytes and end - begin != math.prod(shape) * value_bytes:
        raise ValueError("the shape does not fill the offsets")
    if base + end > size_bytes:
        raise damaged(path, f"is cut off after {size_bytes:,} bytes")
    width = shape[-1] if len(shape) > 1 else 1
    return Tensor(InFile(path, dtype, width * value_bytes, base + begin), tuple(shape) or (1,))
