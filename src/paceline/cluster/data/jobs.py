"""Runs a job on Ray Data: one task reads its chunks, and a pool of workers answers them.

Only the driver writes results, so a job resumes as it does on one process. Ray restarts a worker
that dies, and runs its chunks again. For anything worse, a new pass takes the rows that are left.
"""

import logging
import os
import pickle
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import lru_cache, partial
from itertools import islice
from queue import Empty, Queue
from typing import Any

import pyarrow
import ray
import ray.data

from paceline.cluster.data.chunks import NO_ROWS, ChunkResult, Worker, chunks
from paceline.cluster.ray.shares import FirstReplicaWait, Share
from paceline.errors import PacelineError
from paceline.jobs.results import ResultFile
from paceline.jobs.source import Source

_MAX_CHUNK_ROWS = 8
"""A task costs the driver milliseconds, but a chunk's results all wait for its slowest row."""

PASS_CHUNKS = 20_000
"""Ray Data keeps a record of every block until its dataset ends, so a long job takes several."""

_MIN_CHUNKS_PER_SEAT = 4  # a short job gets smaller chunks, so that it is spread evenly
_RESTARTS = 3  # of one worker; with no limit, a row that exhausts memory would loop for ever
_BYTES_UNDER_WAY = 16 * 2**20  # for each worker: its chunks, those read ahead, and replies
_MAX_UNWRITTEN_REPLIES = 64
_POLL_SECONDS = 0.25
_NODE_CHECK_SECONDS = 2

_log = logging.getLogger(__name__)


def spread_job(
    source: Source, results: ResultFile, model: str, share: Share
) -> Generator[None, None, None]:
    """`run_job`, on as many workers as `share` has replicas. It first yields once one is up."""
    _configure(share.replicas)
    is_up, wait = False, FirstReplicaWait(share)
    while True:  # a finished job gets a pass too, which checks that the model is the same
        with closing(_replies(_dataset(source, results, model, share))) as replies:
            for reply in replies:
                _keep(reply, results)
                if is_up := is_up or bool(reply.model):
                    yield
                else:
                    wait.warn_once_if_long()
        if results.counts.done == source.count:
            return


def _keep(reply: ChunkResult, results: ResultFile) -> None:
    for record in reply.log:
        _log_once(record.levelno, record.getMessage())
    if reply.model:
        results.use_model(reply.model)  # every time, since nodes may hold different files
    if reply.results:
        results.append(reply.results)
    if reply.error:
        raise PacelineError(reply.error)


@lru_cache(maxsize=256)
def _log_once(level: int, text: str) -> None:
    """Every worker gives the same warnings."""
    _log.log(level, "%s", text)


def _configure(replicas: int) -> None:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module=r"ray\.|paceline\.cluster\.data\.jobs")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.target_max_block_size = 1  # so each chunk is a block, and each block a task
    context.memory_usage_poll_interval_s = None  # a thread for every task
    context.execution_no_progress_timeout_s = -1  # an answer, or a new node, may take any time
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=replicas * _BYTES_UNDER_WAY
    )


def _dataset(source: Source, results: ResultFile, model: str, share: Share) -> ray.data.Dataset:
    seats, left = share.settings.resolved().max_num_seqs, source.count - results.counts.done
    rows_each = max(-(-left // share.replicas), 1)
    chunk_rows = min(max(rows_each // (seats * _MIN_CHUNKS_PER_SEAT), 1), _MAX_CHUNK_ROWS)
    # A worker holds a chunk for each seat, so its batch is full even if each is down to one row.
    concurrent_chunks = min(max(seats, 2 * seats // chunk_rows), -(-rows_each // chunk_rows))
    workers = ray.data.ActorPoolStrategy(
        size=min(share.replicas, max(left, 1)),
        max_concurrent_calls_per_actor=concurrent_chunks,
        max_tasks_in_flight_per_actor=concurrent_chunks,
        enable_true_multi_threading=True,
    )
    undone = ray.data.from_items([0]).map_batches(
        partial(_read, source, results.done_rows(), chunk_rows, share.folder, PASS_CHUNKS),
        num_cpus=0,
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )
    return undone.map_batches(
        _Answerer,
        fn_constructor_args=(model, share),
        batch_format="pyarrow",
        compute=workers,
        num_cpus=share.cpus,
        num_gpus=share.gpus,
        max_restarts=_RESTARTS,
    )


def _read(
    source: Source, done: bytes, chunk_rows: int, folder: str, max_chunks: int, _: object
) -> Iterator[pyarrow.Table]:
    """Runs on the driver's machine, so no other needs the file. An error travels as a chunk."""
    os.chdir(folder)
    rows = (row for row in source.rows() if not done[row.number - 1])
    try:
        yield _block(NO_ROWS)  # its reply says that a worker is up, and with which model
        yield from map(_block, islice(chunks(rows, chunk_rows), max_chunks))
    except PacelineError as error:
        yield _block(ChunkResult(error=str(error)))


class _Answerer(Worker):
    def __call__(self, block: pyarrow.Table) -> pyarrow.Table:
        [chunk] = _contents(block)
        return _block(chunk if isinstance(chunk, ChunkResult) else self.answer(chunk))


def _block(value: object) -> pyarrow.Table:
    return pyarrow.table({"pickle": [pickle.dumps(value)]})


def _contents(block: pyarrow.Table) -> list[Any]:
    return [pickle.loads(value) for value in block["pickle"].to_pylist()] if len(block) else []


def _replies(dataset: ray.data.Dataset) -> Generator[ChunkResult, None, None]:
    """The replies of one pass, and empty ones while it waits. Losing a worker's node ends it early,
    because Ray would keep that node's chunks for a worker that it may have no cores to restart."""
    # Ray's public iterators cannot be stopped while they wait, so this holds their executor.
    executor = dataset._create_executor()
    bundles = dataset._build_bundle_iterator(executor)
    arrived: Queue[ChunkResult | Exception | None] = Queue(_MAX_UNWRITTEN_REPLIES)

    def fetch() -> None:
        try:
            for bundle in bundles:
                references: list[Any] = bundle.block_refs
                for block in ray.get(references):
                    for reply in _contents(block):
                        arrived.put(reply)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=fetch, name="paceline-replies", daemon=True).start()
    lost_before, checked_at = _lost_nodes(), time.monotonic()
    try:
        while True:
            try:
                reply = arrived.get(timeout=_POLL_SECONDS)
            except Empty:
                reply = ChunkResult()
            if reply is None:
                return
            if isinstance(reply, Exception):
                raise _explained(reply)
            yield reply
            if time.monotonic() - checked_at >= _NODE_CHECK_SECONDS:
                if _lost_nodes() - lost_before and _a_worker_has_died():
                    _log.warning("A node has left the cluster; its rows go to the others.")
                    return
                checked_at = time.monotonic()
    finally:
        executor.shutdown(force=True)


def _lost_nodes() -> set[str]:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"] for node in nodes if not node["Alive"]}


def _a_worker_has_died() -> bool:
    """In this pass, that is: Ray lists the workers of earlier ones as dead for good."""
    job_id = ray.get_runtime_context().get_job_id()
    actors = ray._private.state.actors(job_id=ray.JobID.from_hex(job_id))
    return any(each["NumRestarts"] and each["State"] != "DEAD" for each in actors.values())


def _explained(error: Exception) -> Exception:
    if not isinstance(error, ray.exceptions.RayError):
        return error
    cause = str(error).strip().rpartition("\n")[2]  # a remote traceback's last line
    if "SYSTEM_ERROR" in cause:
        cause = "it keeps dying, perhaps for lack of memory; try a lower --kv-cache-tokens"
    return PacelineError(f"a worker cannot go on: {cause}")
