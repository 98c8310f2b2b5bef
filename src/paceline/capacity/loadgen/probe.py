"""A few small requests before any load, to learn which requests a server accepts.

They also warm it up, and turn a wrong URL, key or format into one message, not many failures.
"""

import secrets
import time
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import quote

import aiohttp

from paceline.capacity.loadgen.bodies import Bodies
from paceline.capacity.loadgen.exchange import MeasuredReply, send
from paceline.capacity.loadgen.remote import CHAT, COMPLETIONS, DECISIONS, Remote
from paceline.capacity.workloads.workload import Call, Workload
from paceline.errors import PacelineError
from paceline.telemetry.run import Run, is_run, run_of_document

_CALL = Call(id="probe", arrival=0, prompt_tokens=8, output_tokens=2, max_tokens=2)
_QUESTION_WORDS = 4


@dataclass(frozen=True)
class Probe:
    remote: Remote
    session: aiohttp.ClientSession
    timeout: float

    async def bodies(self, workload: Workload, model: str | None, stream: bool) -> Bodies:
        bodies = Bodies(model or await self._first_model(), stream=stream)
        if generated := [call for call in workload.calls if not call.questions]:
            if self.remote.route == DECISIONS:
                raise PacelineError(f"{DECISIONS} takes decisions; give --questions")
            bodies = await self._for_text(bodies, real=generated[0].text is not None)
        if any(call.questions for call in workload.calls):
            bodies = await self._for_decisions(bodies)
        return bodies

    async def server_run(self) -> Run | None:
        """A Paceline server's settings and step cost, as a run with nothing in it."""
        try:
            return await self._run_at("") or await self._run_of_a_replica()
        except PacelineError:  # a gateway in front may keep other routes to itself
            return None

    async def _run_at(self, prefix: str) -> Run | None:
        document = await self.remote.get(self.session, f"{prefix}/run?last=0&steps=0")
        return run_of_document(document, "") if is_run(document) else None

    async def _run_of_a_replica(self) -> Run | None:
        """They all have the same settings, so the first speaks for them."""
        match await self.remote.get(self.session, "/health"):
            case {"replicas": dict(names)} if names:
                run = await self._run_at(f"/replicas/{quote(next(iter(names)), safe='')}")
                return run and replace(run, settings=run.settings | {"replicas": len(names)})
        return None

    async def _first_model(self) -> str:
        listed: Any = await self.remote.get(self.session, "/v1/models")
        for key, name in (("data", "id"), ("models", "name")):  # OpenAI's shape, and jev's
            try:
                return str(listed[key][0][name])
            except (LookupError, TypeError):
                continue
        return "default"

    async def _for_text(self, bodies: Bodies, real: bool) -> Bodies:
        """Real prompts try chat first. Made-up ones try completions, which add no template."""
        routes = [CHAT, COMPLETIONS] if real else [COMPLETIONS, CHAT]
        refusals = []
        for route in [self.remote.route] if self.remote.route else routes:
            for extensions in (True, False):
                attempt = replace(bodies, route=route, extensions=extensions)
                reply = await self._ask(attempt, _CALL)
                if not _is_refusal(reply):
                    added = (reply.prompt_tokens or 0) - _CALL.prompt_tokens
                    return replace(attempt, prompt_overhead=max(0, added))
                refusals.append((route, reply))
                if reply.status not in (400, 422):
                    break
        # Prefer the error of a route that exists, since a 404 explains nothing.
        route, reply = min(reversed(refusals), key=lambda each: each[1].status in (404, 405))
        raise PacelineError(f"{self.remote.root}{route} refused a small request: {reply.problem}")

    async def _for_decisions(self, bodies: Bodies) -> Bodies:
        counts = []
        for questions in (1, 2):
            reply = await self._ask(
                bodies, replace(_CALL, questions=(_QUESTION_WORDS,) * questions)
            )
            if _is_refusal(reply):
                where = self.remote.root + DECISIONS
                raise PacelineError(f"{where} refused a small request: {reply.problem}")
            counts.append(reply.prompt_tokens or 0)
        question = counts[1] - counts[0]
        return replace(
            bodies,
            state_overhead=max(0, counts[0] - question - _CALL.prompt_tokens),
            question_overhead=max(0, question - _QUESTION_WORDS),
        )

    async def _ask(self, bodies: Bodies, call: Call) -> MeasuredReply:
        route, body = bodies.of(call, secrets.token_hex(2))
        url = self.remote.root + route
        reply = await send(self.session, url, body, time.monotonic() + self.timeout)
        if reply.status is None:
            raise self.remote.unreachable(reply.problem)
        self.remote.check_key(reply.status)
        if reply.wrong_shape:
            raise PacelineError(
                f"{url} does not answer in the expected form: it sent {reply.problem}"
            )
        return reply


def _is_refusal(reply: MeasuredReply) -> bool:
    """Whether the request's form was refused. A busy or failing server is measured instead."""
    return reply.status == 501 or (300 <= (reply.status or 0) < 500 and reply.status != 429)
