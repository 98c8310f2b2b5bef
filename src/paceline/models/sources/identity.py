"""Tells one model from another: for `/health`, for a job's results, and for the cache.

All of it is read while the model loads, because afterwards the files may hold another model.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import get_args

from paceline.config import Quantization
from paceline.errors import PacelineError
from paceline.models import files
from paceline.models.sources import cache
from paceline.models.sources.modules import module_files

_TOKENIZER_FILES = (files.TOKENIZER, files.TOKENIZER_CONFIG, files.CHAT_TEMPLATE)
_DECISION_FILES = (files.DECISION_CONFIG, files.DECISION_TEMPLATE)
_IN_FINGERPRINT = (files.CONFIG, *_TOKENIZER_FILES, files.TOOL_TEMPLATE, *_DECISION_FILES)

# Stored results hold a job's digest, so these three and their order must never change.
_IN_JOB_DIGEST = (files.CONFIG, files.GENERATION_CONFIG, *_TOKENIZER_FILES, *_DECISION_FILES)
_SAMPLES = 512
_SAMPLE_BYTES = 1024


class Identity:
    """Make it before any of the files is read, and read them within `unchanged`."""

    def __init__(self, model: str, origin: Path, weight_files: list[Path]) -> None:
        self._model, self._origin, self.weight_files = model, origin, weight_files
        self._weight_stamps = cache.stamps(weight_files)
        self._samples = self._read_samples()
        self._stamps: cache.Stamps = {}  # of the other files
        self._small_hashes: dict[str, str] = {}
        self.job_digests: Mapping[str, str] = {}  # by quantization

    @classmethod
    def of_folder(cls, model: str, origin: Path, folder: Path) -> "Identity":
        in_modules = module_files(folder)
        dense = [name for name in in_modules if name.endswith(files.WEIGHTS)]
        pooling = [name for name in (*files.POOLING_CONFIGS, *in_modules) if name not in dense]
        small = {*_IN_JOB_DIGEST, *_IN_FINGERPRINT, *pooling}
        watched = (*small, files.SPECIAL_TOKENS, files.WEIGHTS, files.WEIGHTS_INDEX)
        stamps = cache.stamps(folder / name for name in watched)
        names = files.names_in(folder)
        files.require(files.CONFIG, names, model)
        weights = files.weight_files(folder / files.weights_entry(names, model))
        self = cls(model, origin, [*weights, *(folder / name for name in dense)])
        read = {name: files.read_bytes(folder / name) for name in small if (folder / name).exists()}
        self._stamps = stamps
        self._small_hashes = {
            name: _sha256(read[name]) for name in read.keys() & {*_IN_FINGERPRINT, *pooling}
        }
        self.digest_with(*(read[name] for name in (*_IN_JOB_DIGEST, *pooling) if name in read))
        return self

    def digest_with(self, *settings: bytes) -> None:
        """Give what an answer depends on besides the weights. Only contents count, so that a job
        can resume on a copy or on another machine."""
        self.job_digests = {
            quantization: _sha256(quantization.encode(), *settings, self._samples)[:16]
            for quantization in get_args(Quantization)
        }

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Refuse what was read within, if a file has changed since this identity was taken.

        That takes the place of any other error, which a half-copied file would explain.
        """
        try:
            yield
        finally:
            # A single long write sets a file's stamp only as it begins, but shows in the samples.
            if not (
                cache.are_current(self._stamps | self._weight_stamps)
                and self._read_samples() == self._samples
            ):
                raise PacelineError(
                    f"the files of {self._model} changed while it was being loaded; "
                    "launch again once they are all written"
                ) from None

    def cache_folder(self) -> Path:
        """Where to keep what is made from these very weights."""
        key = _sha256(repr([*self._weight_stamps.values(), _sha256(self._samples)]).encode())
        return cache.open_entry(self._origin, key, self._weight_stamps)

    @cached_property
    def file_hashes(self) -> dict[str, str]:
        """The SHA-256 of each file that an answer depends on, by name. Ask during the launch."""
        return dict(sorted((self._small_hashes | self._weight_hashes()).items()))

    @property
    def fingerprint(self) -> str:
        """One hash for them all: that of what `sha256sum` prints for these files."""
        return _sha256(*(os.fsencode(f"{sha}  {name}\n") for name, sha in self.file_hashes.items()))

    def _weight_hashes(self) -> dict[str, str]:
        """Gigabytes take seconds to hash, so only the first launch does it."""

        def hash_files() -> dict[str, str]:
            with self.unchanged(), ThreadPoolExecutor() as pool:
                names = files.names_of(self.weight_files)
                return dict(zip(names, pool.map(_hash_file, self.weight_files), strict=True))

        return dict(cache.remembered(self.cache_folder() / "sha256", hash_files))

    def _read_samples(self) -> bytes:
        """Enough to know the weights by, since training changes nearly all of a tensor."""
        samples = []
        for path in self.weight_files:
            with files.opened(path) as file:
                size_bytes = os.fstat(file.fileno()).st_size
                offsets = (sample * size_bytes // _SAMPLES for sample in range(_SAMPLES))
                samples += [os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets]
        return b"".join(samples)


def _hash_file(path: Path) -> str:
    with files.opened(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sha256(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()
