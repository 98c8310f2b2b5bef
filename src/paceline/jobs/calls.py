"""A row as the engine takes it, by the same translation as its HTTP route."""

import hashlib
import json
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.engine.engine import Engine
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Completion
from paceline.errors import InvalidRequest, PacelineError
from paceline.jobs.rows import DECISIONS, JobRow, Result
from paceline.protocols.decisions import Decision, DecisionRequest
from paceline.protocols.embeddings.replies import EmbeddingReply, RerankReply
from paceline.protocols.embeddings.requests import EMBEDDINGS, RERANK
from paceline.protocols.openai.endpoints import translate
from paceline.protocols.openai.errors import describe
from paceline.protocols.responses import endpoints as responses
from paceline.protocols.responses.requests import RESPONSES
from paceline.protocols.responses.store import OwnResponses, ResponseStore
from paceline.protocols.wire import checked_object

TOO_DEEP = "the request is nested too deeply"

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class PreparedRow:
    row: JobRow
    submission: Submission
    render: Callable[[Completion], Mapping[str, Any]]
    decision: Decision | None = None
    prior: Submission | None = None  # while that of the decision is running
    tries: int = 0

    @property
    def running(self) -> Submission:
        return self.prior or self.submission

    def result(self, ending: Completion | InvalidRequest) -> Result:
        if isinstance(ending, InvalidRequest):
            return failure(self.row, ending)
        return Result(self.row.number, self.row.line, self.row.id, 200, {**self.render(ending)})


def prepare(row: JobRow, engine: Engine) -> PreparedRow | Result:
    """The row's call, or the error that is its result."""
    if row.problem:
        return failure(row, InvalidRequest(row.problem))
    try:
        if (url := row.url_for(engine.model.task)) in (EMBEDDINGS, RERANK):
            kind = EmbeddingReply if url == EMBEDDINGS else RerankReply
            body = checked_object(row.body | {"service_tier": "flex"})
            pooled = kind(body, engine, time.monotonic())
            return PreparedRow(row, pooled.submission, pooled.whole)
        if row.url == DECISIONS:
            request, request_id = DecisionRequest.of(row.body), secrets.token_hex(12)
            decision = Decision(request, engine, request_id, time.monotonic(), background=True)
            return PreparedRow(row, decision.submission, decision.reply, decision)
        if row.url == RESPONSES:
            # A row must give the same result on any run, so it neither reads nor leaves a response.
            body, nothing = (
                _generation_body(row) | {"store": False},
                OwnResponses(ResponseStore(), ""),
            )
            response = responses.translate(body, engine, time.monotonic(), nothing)
            return PreparedRow(row, response.submission, response.whole)
        reply = translate(row.url, _generation_body(row), engine, time.monotonic())
        return PreparedRow(row, reply.submission, reply.whole)
    except PacelineError as error:
        return failure(row, error)
    except RecursionError:
        return failure(row, InvalidRequest(TOO_DEEP))
    except Exception:  # or every rerun would stop at this same row
        _log.exception("Line %d of a job met a bug.", row.line)
        return failure(row, PacelineError("the row met a bug in Paceline; the log has the cause"))


def failure(row: JobRow, error: PacelineError) -> Result:
    status, body = describe(error)
    return Result(row.number, row.line, row.id, status, {**body})


def seed_of(row: JobRow) -> int:
    """Every release must derive the same seed, or a resumed job would differ from a whole one."""
    text = json.dumps([row.id, row.body], sort_keys=True, separators=(",", ":"))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _generation_body(row: JobRow) -> dict[str, Any]:
    overridden = {"service_tier": "flex", "stream": None, "stream_options": None}
    body = checked_object(row.body | overridden)
    if body.get("seed", -1) == -1:
        body["seed"] = seed_of(row)
    return body
