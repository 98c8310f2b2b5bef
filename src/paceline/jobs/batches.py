"""Runs a store's batches in the background of live engines, one at a time and oldest first."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from paceline.config import EngineConfig
from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.errors import (
    DiskTrouble,
    InUse,
    InvalidRequest,
    LoadFailed,
    PacelineError,
    Unavailable,
)
from paceline.jobs.answers import require_engine
from paceline.jobs.earlier_results import check_earlier_results
from paceline.jobs.results import ResultCounts, ResultFile, parse_result
from paceline.jobs.rows import DECISIONS, JobRow, request_rows
from paceline.jobs.runner import model_mark, run_job
from paceline.jobs.source import Source
from paceline.jobs.store import UNFINISHED, OutputKey, Store, new_id
from paceline.models import Task
from paceline.protocols.decisions.listing import without_alias
from paceline.protocols.embeddings.requests import EMBEDDINGS, RERANK
from paceline.protocols.openai.batches import Batch, BatchErrors, BatchRequest

REPORT_SECONDS = 1.0
"""How often a running batch stores its counts, and so how soon it sees that it is cancelled."""

_TASKS: dict[str, Task] = {EMBEDDINGS: "embed", RERANK: "rerank"}  # others generate

_log = logging.getLogger(__name__)


def max_sequences(config: EngineConfig) -> int:
    """How much of the engine a batch may hold: never more than half of the queue.

    Only `deadline` lets others past background work. Under any other policy they need free seats.
    """
    seats, queue = config.max_num_seqs, config.request_window
    return max(1, min(2 * seats if config.policy == "deadline" else seats // 2, queue // 2))


class Batches:
    """Its thread lives only while there is work, and ends once the engine takes no more."""

    def __init__(self, engines: Engines, store: Store) -> None:
        self._engines = engines
        self._store = store
        self._lock = threading.Lock()
        self._working = False
        self._woken = False  # since the thread last looked in the store
        self._swept = False

    def create(self, request: BatchRequest) -> Batch:
        engine = self._engine_for(request)
        batch = Batch(
            id=new_id("batch_"),
            object="batch",
            endpoint=request.endpoint,
            model=engine.name,
            input_file_id=request.input_file_id,
            completion_window=request.completion_window,
            status="validating",
            output_file_id=None,
            error_file_id=None,
            errors=None,
            created_at=int(time.time()),
            in_progress_at=None,
            cancelling_at=None,
            completed_at=None,
            cancelled_at=None,
            failed_at=None,
            expires_at=None,
            request_counts={"total": 0, "completed": 0, "failed": 0},
            usage=None,
            metadata=request.metadata,
        )
        self._store.add_batch(batch, model_mark(engine).digest)
        return batch

    def cancel(self, batch_id: str) -> Batch:
        """Whoever is running the batch will end it. If nobody is, it ends here and now."""
        with self._store.editing(batch_id) as batch:
            if batch["status"] in ("completed", "failed"):
                raise InvalidRequest(f"the batch has {batch['status']}, and cannot be cancelled")
            if batch["status"] in ("validating", "in_progress"):
                batch["status"], batch["cancelling_at"] = "cancelling", int(time.time())
        self._advance(batch_id, None)
        return self._store.batch(batch_id)

    def wake(self) -> None:
        """Look for work. Nothing polls: this is called at launch and on each request about jobs."""
        with self._lock:
            self._woken = True
            if not self._working:
                self._working = True
                threading.Thread(target=self._work, name="paceline-jobs", daemon=False).start()

    def _engine_for(self, request: BatchRequest) -> Engine:
        """A batch is for one model: the one that its first row names."""
        name = None
        if len(self._engines) > 1:
            self._store.file(request.input_file_id)
            with suppress(PacelineError):  # a file that cannot be read fails its batch later
                rows = request_rows(self._store.file_path(request.input_file_id), request.endpoint)
                name = next((self._name_in(row) for row in rows if not row.problem), None)
        return self._engines.choose(name, _TASKS.get(request.endpoint, "generate"))

    def _name_in(self, row: JobRow) -> str | None:
        name = row.body.get("model")
        if not isinstance(name, str):
            return None
        return without_alias(self._engines, name) if row.url == DECISIONS else name

    def _engine_of(self, batch_id: str, digest: str) -> Engine | None:
        """One with the weights that the batch began with, and if it can be, with the name too."""
        same = [engine for engine in self._engines if model_mark(engine).digest == digest]
        name = self._store.batch(batch_id)["model"]
        return min(same, key=lambda engine: engine.name != name, default=None)

    def _work(self) -> None:
        while self._take_wake():
            try:
                self._run_own_batches()
            except Unavailable:
                pass  # the next launch, or the next request, takes it up again
            except DiskTrouble as error:
                _log.warning("Batches cannot run: %s.", error)
            except Exception:
                _log.exception("Batches have stopped because of a bug.")

    def _take_wake(self) -> bool:
        """Whether there is a reason to look again. If not, the thread counts as ended."""
        with self._lock:
            self._working, self._woken = self._woken, False
            return self._working

    def _run_own_batches(self) -> None:
        if not self._store.exists():
            return
        at_launch, self._swept = not self._swept, True
        if at_launch:
            self._store.sweep()
        for batch_id, status, digest in self._store.unfinished():
            engine = self._engine_of(batch_id, digest)
            if status == "cancelling" or engine:
                self._advance(batch_id, engine)
            elif at_launch:
                model = self._store.batch(batch_id)["model"]
                _log.info("%s is left for a server of its own model, %r.", batch_id, model)

    def _advance(self, batch_id: str, engine: Engine | None) -> None:
        """Take a batch to its end, unless someone else has it or the disk is in the way.

        One that has been cancelled needs no engine.
        """
        with suppress(InUse), self._store.claim(batch_id) as results_path:
            batch = self._store.batch(batch_id)  # its last holder may have ended it
            try:
                if batch["status"] in UNFINISHED:
                    self._run(batch, results_path, engine)
            except DiskTrouble as error:
                if not batch["errors"]:
                    _log.warning("%s is paused: %s.", batch_id, error)
                with self._store.editing(batch_id) as batch:
                    batch["errors"] = _errors("paused", error)
                return
            self._store.sweep()

    def _run(self, batch: Batch, results_path: Path, engine: Engine | None) -> None:
        cancelled = batch["status"] == "cancelling"
        if cancelled and not results_path.exists():
            self._end(batch["id"], None, None)
            return
        if not cancelled:
            self._store.check_disk_use()
        path = self._store.file_path(batch["input_file_id"])
        # One that has begun may be from a server of one model, where any name was that model's.
        unchecked = engine if batch["status"] == "validating" and len(self._engines) > 1 else None
        try:
            source = Source(path, partial(self._rows, path, batch["endpoint"], unchecked))
            results = ResultFile(results_path, source.digest, source.count)
        except (Unavailable, DiskTrouble):
            raise
        except PacelineError as error:
            self._end(batch["id"], None, _errors("invalid_file", error))
            return
        with results:
            errors = None
            if engine and not cancelled:
                errors = self._answer(batch["id"], source, results, engine)
            self._end(batch["id"], results, errors)

    def _rows(self, path: Path, endpoint: str, engine: Engine | None) -> Iterator[JobRow]:
        """With an `engine`, no row may name another model."""
        for row in request_rows(path, endpoint):
            require_engine(self._engines[0])  # checking a large file must not hold up a shutdown
            if engine and (name := self._name_in(row)) and self._engines.find(name) is not engine:
                raise PacelineError(
                    f"line {row.line} names {name!r:.200}, but the batch is for {engine.name!r}; "
                    "a batch takes one model"
                )
            yield row

    def _answer(
        self, batch_id: str, source: Source, results: ResultFile, engine: Engine
    ) -> BatchErrors | None:
        """Returns when every row is done, the batch is cancelled, or the engine has failed it."""
        if not self._report(batch_id, results):
            return None
        job = run_job(source, results, engine, max_sequences(engine.config))
        reported_at = time.monotonic()
        try:
            check_earlier_results(source, results)
            with closing(job):
                for _ in job:
                    if time.monotonic() - reported_at >= REPORT_SECONDS:
                        self._store.check_disk_use()
                        if not self._report(batch_id, results):
                            break
                        reported_at = time.monotonic()
        except LoadFailed as error:  # left unfinished, it would hold up the other models' batches
            return _errors("server_error", error)
        except (Unavailable, DiskTrouble):
            raise
        except PacelineError as error:
            return _errors("server_error", error)
        except Exception:  # left unfinished, it would hold up every batch behind it
            _log.exception("%s met a bug.", batch_id)
            return _errors("server_error", PacelineError("the batch met a bug; see the log"))
        return None

    def _report(self, batch_id: str, results: ResultFile) -> bool:
        """Store the counts so far. False if the batch has been cancelled."""
        with self._store.editing(batch_id) as batch:
            _count(batch, results.counts, results.rows)
            batch["errors"] = None
            if batch["status"] == "validating":
                batch["status"], batch["in_progress_at"] = "in_progress", int(time.time())
        return batch["status"] == "in_progress"

    def _end(self, batch_id: str, results: ResultFile | None, errors: BatchErrors | None) -> None:
        """However it ended, the rows that were done are handed over."""
        outputs: dict[OutputKey, Iterable[bytes]] = {}
        if results and results.counts.completed:
            outputs["output_file_id"] = (x for x in results.lines() if not parse_result(x).failed)
        if results and results.counts.failed:
            outputs["error_file_id"] = (x for x in results.lines() if parse_result(x).failed)
        with self._store.editing(batch_id, outputs) as batch:
            now, batch["errors"] = int(time.time()), errors
            if results:
                _count(batch, results.counts, results.rows)
            if errors:
                batch["status"], batch["failed_at"] = "failed", now
            elif batch["status"] == "cancelling":
                batch["status"], batch["cancelled_at"] = "cancelled", now
            else:
                batch["status"], batch["completed_at"] = "completed", now
        notice = "%(id)s %(status)s: %(completed)d of %(total)d rows answered, %(failed)d failed."
        _log.info(notice, {**batch, **batch["request_counts"]})


def _count(batch: Batch, counts: ResultCounts, rows: int) -> None:
    batch["request_counts"] = {
        "total": rows,
        "completed": counts.completed,
        "failed": counts.failed,
    }
    batch["usage"] = {
        "input_tokens": counts.input_tokens,
        "input_tokens_details": {"cached_tokens": counts.cached_tokens},
        "output_tokens": counts.output_tokens,
        "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
        "total_tokens": counts.input_tokens + counts.output_tokens,
    }


def _errors(code: str, error: PacelineError) -> BatchErrors:
    return {"object": "list", "data": [{"code": code, "message": str(error)}]}
