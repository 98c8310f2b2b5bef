"""The metadata and tensors of a model, joined from its parts, each value checked as it is read."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from paceline.errors import PacelineError
from paceline.models import files
from paceline.models.gguf.header import BadHeader, Damaged, Header, Strings, read_header, shown
from paceline.models.weights.tensors import Tensor

T = TypeVar("T")

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    str: "a string",
    Strings: "an array of strings",
    np.ndarray: "an array of numbers",
}


@dataclass(frozen=True, slots=True)
class Contents:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    digest: bytes  # of the headers
    read: Callable[[Tensor], np.ndarray] = Tensor.read  # before a download, there are no values

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.metadata.get(key)
        if value is not None and type(value) is not kind:
            raise PacelineError(f"{key} must be {_KINDS[kind]}")
        return value

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.optional(key, kind)
        if value is None and (value := default) is None:
            raise PacelineError(f"{key} is missing")
        return value

    def one_of(self, key: str, supported: Sequence[str]) -> str:
        value = self.get(key, str)
        if value not in supported:
            raise PacelineError(
                f'{key} is "{shown(value)}", and only {", ".join(supported)} are supported'
            )
        return value


def read_contents(paths: list[Path]) -> Contents:
    return join([_header_of(path) for path in paths], paths)


def join(headers: list[Header], paths: list[Path]) -> Contents:
    """The first part holds the metadata, and each some of the tensors."""
    tensors: dict[str, Tensor] = {}
    for index, (header, path) in enumerate(zip(headers, paths, strict=True)):
        number, count = (header.metadata.get(f"split.{key}", 0) for key in ("no", "count"))
        if type(number) is not int or type(count) is not int:
            raise files.damaged(path, "has a damaged header")
        if (number, count or 1) != (index, len(paths)):
            raise PacelineError(
                f"{path} says that it is part {number + 1} of {count or 1}; keep all parts in one "
                "folder, with names that end like -00001-of-00003.gguf"
            )
        if twice := tensors.keys() & header.tensors.keys():
            raise PacelineError(f"{path} belongs to another model: it repeats {shown(min(twice))}")
        tensors |= header.tensors
    return Contents(headers[0].metadata, tensors, b"".join(header.digest for header in headers))


def _header_of(path: Path) -> Header:
    try:
        with files.opened(path) as file:
            return read_header(path, file.read, os.fstat(file.fileno()).st_size)
    except Damaged as fault:
        raise files.damaged(path, str(fault)) from None
    except BadHeader as fault:
        raise PacelineError(f"{path} {fault}") from None
