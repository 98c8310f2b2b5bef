import logging
import marshal
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from paceline.cluster.data.chunks import Worker, chunks
from paceline.cluster.ray.shares import local_share
from paceline.jobs.answers import SORTED_ROWS
from paceline.jobs.rows import COMPLETIONS, JobRow
from paceline.settings import Settings
from tests.serving import Gate


def rows(prompts, **body):
    for n, prompt in enumerate(prompts, 1):
        yield JobRow(n, n, str(n), COMPLETIONS, {"prompt": prompt, **body})


def prompts_in(chunk):
    return [JobRow(*marshal.loads(row)).body.get("prompt") for row in marshal.loads(chunk)]


@pytest.fixture
def worker(tiny_model, monkeypatch):
    monkeypatch.setattr(logging.getLogger("paceline"), "handlers", [])
    worker = Worker(str(tiny_model()), local_share(Settings(threads=1, max_num_seqs=4)))
    worker.engine._loop.runner = Gate(worker.engine._loop.runner)
    yield worker
    worker.engine.close()


def test_rows_that_start_alike_share_a_chunk_and_long_ones_go_alone():
    given = ["b 1", "a 22", "b 333", "a 4444", "y" * 40_000, "z" * 40_000]
    expected = [["a 22", "a 4444"], ["b 1", "b 333"], [given[4]], [given[5]]]
    assert list(map(prompts_in, chunks(rows(given), 2))) == expected


def test_input_is_read_only_a_stretch_ahead():
    endless = count()
    next(chunks(rows(map(str, endless)), 8))
    assert next(endless) == SORTED_ROWS


def test_a_row_too_deep_to_send_is_a_bad_row(worker):
    deep = []
    for _ in range(50_000):
        deep = [deep]
    [result] = worker.answer(next(chunks(rows(["a"], extra=deep), 8))).results
    assert result.body["error"]["message"] == "the request is nested too deeply"


def test_chunks_share_one_batch(worker):
    with ThreadPoolExecutor(4) as threads:
        some = chunks(rows(map(str, range(40)), max_tokens=100, ignore_eos=True), 2)
        assert sum(len(reply.results) for reply in threads.map(worker.answer, some)) == 40
    sizes = [len(step) for step in worker.engine._loop.runner.steps]
    assert sum(sizes) / len(sizes) > 3.6  # of 4 seats


def test_a_broken_engine_sends_its_error_and_its_log_and_fails_no_row(worker):
    worker.engine._loop.runner.error = RuntimeError("the cause")
    reply = worker.answer(next(chunks(rows(["a"]), 8)))
    assert (reply.results, reply.error[:7]) == ([], "line 1:")
    assert "RuntimeError: the cause" in reply.log[0].getMessage()


def test_a_model_that_does_not_load_is_told_of_in_the_usual_words(monkeypatch):
    monkeypatch.setattr(logging.getLogger("paceline"), "handlers", [])
    assert "neither a folder" in Worker("./no/such", local_share(Settings())).answer(b"").error
