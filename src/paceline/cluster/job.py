"""Runs a job from start to end, in this process or on Ray, whichever its settings say."""

import logging
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from paceline.cluster.ray.session import ray_session
from paceline.cluster.ray.shares import prepare_locally
from paceline.engine.launch import launch
from paceline.jobs.earlier_results import check_earlier_results
from paceline.jobs.report import progress, summary
from paceline.jobs.results import ResultFile
from paceline.jobs.runner import own_window, run_job
from paceline.jobs.source import Source
from paceline.jobs.time_left import Underway
from paceline.settings import Settings


def finish_job(source: Source, results: ResultFile, model: str, settings: Settings) -> list[str]:
    """Run the rows that are left, and give the summary's lines."""
    logging.basicConfig(format="%(message)s")
    check_earlier_results(source, results)
    before = replace(results.counts)
    settings = replace(settings, preset=settings.preset or "offline", served_model_name=None)
    try:
        with _job(source, results, model, settings) as job:
            began = time.monotonic()
            with closing(job), progress(source.count, before) as show:
                for underway in job:
                    show(results.counts, underway)
            seconds = time.monotonic() - began
    except KeyboardInterrupt:
        print(f"Stopped after {results.counts.done:,} of {source.count:,} rows.", file=sys.stderr)
        raise
    return summary(before, results.counts, seconds)


@contextmanager
def _job(
    source: Source, results: ResultFile, model: str, settings: Settings
) -> Iterator[Generator[Underway | None, None, None]]:
    if not settings.uses_ray:
        with closing(launch(model, settings)) as engine:
            yield run_job(source, results, engine, own_window(engine))
        return
    if not settings.ray_address:
        settings = prepare_locally(model, settings)
    with ray_session(settings) as share:
        from paceline.cluster.data.jobs import spread_job

        job = spread_job(source, results, model, share)
        next(job)  # so that loading counts in no rate, as on one process
        yield job
