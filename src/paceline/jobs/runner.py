"""Runs the rows that have no result yet."""

import hashlib
import os
from collections.abc import Generator
from contextlib import closing

from paceline.engine.engine import Engine
from paceline.jobs.answers import answer_rows
from paceline.jobs.results import ModelMark, ResultFile
from paceline.jobs.source import Source
from paceline.models import files

_DEFINING_FILES = (
    files.CONFIG,
    files.GENERATION_CONFIG,
    files.TOKENIZER,
    files.TOKENIZER_CONFIG,
    files.CHAT_TEMPLATE,
)
_WEIGHT_SAMPLES = 512
_SAMPLE_BYTES = 1024


def run_job(
    source: Source, results: ResultFile, engine: Engine, most_sequences: int
) -> Generator[None, None, None]:
    """Yields after each write, and at least once a second. Closing it withdraws the open rows."""
    results.use_model(model_mark(engine))
    undone = (row for row in source.rows() if not results.has(row.number))
    with closing(answer_rows(undone, engine, most_sequences)) as answers:
        for finished in answers:
            if finished:
                results.append(finished)
            yield


def own_window(engine: Engine) -> int:
    """For a job with the engine to itself: a batch runs and another waits, so no seat is empty."""
    return 2 * engine.config.max_num_seqs


def model_mark(engine: Engine) -> ModelMark:
    """Knows a model by its contents, so that a job can resume on a copy or on another machine.

    Stored results hold this digest: what goes into it must never change. The weights are sampled,
    since training changes nearly all of a tensor and reading gigabytes would delay every start.
    """
    model, quantization = engine.model, engine.config.quantization
    names = files.names_in(model.folder)
    digest = hashlib.sha256(str(quantization).encode())
    for name in _DEFINING_FILES:
        if name in names:
            # In pieces: the allocator would keep a tokenizer's megabytes for each thread that asks.
            with (model.folder / name).open("rb") as file:
                while piece := file.read(2**16):
                    digest.update(piece)
    for path in files.weight_files(model.folder / files.weights_entry(names, model.name)):
        with path.open("rb") as file:
            size_bytes = path.stat().st_size
            for sample in range(_WEIGHT_SAMPLES):
                offset = sample * size_bytes // _WEIGHT_SAMPLES
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    return ModelMark(f"{model.name} ({quantization})", digest.hexdigest()[:16])
