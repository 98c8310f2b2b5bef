"""What `paceline decide` and `paceline batch --prompt` do once they have their job."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from paceline.cluster.job import finish_job
from paceline.jobs.report import fail_if_rows_did
from paceline.jobs.results import ResultFile
from paceline.jobs.tables.job import Job
from paceline.settings import Settings


def run_and_write(job: Job, output: Path | None, model: str, settings: Settings) -> None:
    """With no `output`, the answers are printed, and nothing is kept to resume from."""
    for notice in job.notices:
        print(notice, file=sys.stderr)
    with TemporaryDirectory(prefix="paceline-") as scratch:
        kept = output and not job.is_single
        path = Path(f"{output}.results.jsonl" if kept else f"{scratch}/results.jsonl")
        with ResultFile(path, job.source.digest, job.source.count) as results:
            if output:
                job.check_output(output, results)
            report = finish_job(job.source, results, model, settings)
            if output:
                job.write(output, results)
            else:
                sys.stdout.buffer.writelines(job.output(results, None))
                sys.stdout.flush()
            if not job.is_single:
                report += job.report(results)
                print(*report, sep="\n", file=sys.stdout if output else sys.stderr)
    fail_if_rows_did(results.counts)
    job.check_rows(results)
