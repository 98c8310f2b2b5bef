"""Runs the rows that have no result yet."""

from collections.abc import Generator
from contextlib import closing

from paceline.engine.engine import Engine
from paceline.jobs.answers import answer_rows
from paceline.jobs.results import ModelMark, ResultFile
from paceline.jobs.source import Source
from paceline.jobs.time_left import Underway


def run_job(
    source: Source, results: ResultFile, engine: Engine, max_sequences: int
) -> Generator[Underway, None, None]:
    """Yields after each write, and at least once a second. Closing it withdraws the open rows."""
    results.use_model(model_mark(engine))
    undone = (row for row in source.rows() if not results.has(row.number))
    with closing(answer_rows(undone, engine, max_sequences)) as answers:
        for finished in answers:
            if finished:
                results.append(finished)
            tokens = engine.stats.prefill_tokens + engine.stats.output_tokens
            yield Underway(engine.open_requests, tokens)


def own_window(engine: Engine) -> int:
    """For a job with the engine to itself: a batch runs and another waits, so no seat is empty."""
    return 2 * engine.config.max_num_seqs


def model_mark(engine: Engine) -> ModelMark:
    model, quantization = engine.model, engine.config.quantization
    return ModelMark(f"{model.name} ({quantization})", model.identity.job_digests[quantization])
