"""The routes that speak of the whole server. Each asks every replica, or says which to ask."""

import asyncio
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import aiohttp
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from paceline.cluster.serve.forwarding import REPLICA_HEADER, headers_for, url_for
from paceline.cluster.serve.roster import Address
from paceline.server.http.failures import refusal
from paceline.server.http.responses import json_response
from paceline.server.monitoring import exposition
from paceline.server.monitoring.exposition import Series, labels_text
from paceline.timers import timeout

_TIMEOUT_SECONDS = 3.0


@dataclass(frozen=True, slots=True)
class ReplicaResponse:
    status: int  # 0 if there was none
    body: bytes = b""


async def ask_all(
    session: aiohttp.ClientSession, addresses: Iterable[Address], request: Request
) -> dict[str, ReplicaResponse]:
    async def ask(address: Address) -> tuple[str, ReplicaResponse]:
        url, headers = url_for(address, request.scope), headers_for(address, request)
        try:
            async with timeout(_TIMEOUT_SECONDS), session.get(url, headers=headers) as got:
                return address.name, ReplicaResponse(got.status, await got.read())
        except (aiohttp.ClientError, TimeoutError):
            return address.name, ReplicaResponse(0)

    return dict(await asyncio.gather(*map(ask, addresses)))


def health(request: Request, answers: Mapping[str, ReplicaResponse]) -> Response:
    """Ready while any replica is, since the others' requests go to it."""
    states = {name: _state(answer) for name, answer in answers.items()}
    for answer in answers.values():
        if answer.status == 200:
            return json_response(json.loads(answer.body) | {"replicas": states})
    reasons = "".join(f"; {name}: {state}" for name, state in states.items())
    return refusal(request.scope, 503, f"no replica is ready{reasons}")


def _state(answer: ReplicaResponse) -> str:
    if answer.status in (0, 200):
        return "ready" if answer.status else "it does not answer"
    return str(json.loads(answer.body)["error"]["message"])


def metrics(answers: Mapping[str, ReplicaResponse], own: Iterable[Series]) -> Response:
    """Labelled, not added up: a sum would fall when a replica went, and look like a restart."""
    texts = {name: each.body.decode() for name, each in answers.items() if each.status == 200}
    count = Series("gauge", "paceline_replicas", len(texts), "Replicas that this scrape holds.")
    text = count.text() + labelled(texts | {"front": "".join(series.text() for series in own)})
    return Response(text, media_type=exposition.MEDIA_TYPE)


def labelled(texts: Mapping[str, str]) -> str:
    """Several replicas' metrics as one text, in which the samples of a series must be together."""
    families: dict[str, list[str]] = {}
    for replica, text in texts.items():
        label = labels_text(replica=replica)
        for family in f"\n{text}".split("\n# HELP ")[1:]:
            meaning, kind, *samples = family.removesuffix("\n").split("\n")
            lines = families.setdefault(kind, [f"# HELP {meaning}", kind])
            for sample in samples:
                name, brace, rest = sample.partition("{")
                lines.append(
                    f"{name}{{{label},{rest}" if brace else sample.replace(" ", f"{{{label}}} ", 1)
                )
    return "".join(f"{line}\n" for lines in families.values() for line in lines)


def story(request: Request, answers: Mapping[str, ReplicaResponse]) -> Response:
    """The answer of the one replica that served the request."""
    for name, answer in answers.items():
        if answer.status == 200:
            return Response(answer.body, 200, {REPLICA_HEADER: name}, "application/json")
    if silent := [name for name, answer in answers.items() if answer.status != 404]:
        return refusal(request.scope, 503, f"replica {silent[0]} may have it, but does not answer")
    message = "no replica remembers a request with this id; one that stops takes its past with it"
    return refusal(request.scope, 404, message)


def no_single_run(request: Request, names: Iterable[str]) -> Response:
    paths = " or ".join(f"/replicas/{name}/run" for name in names) or "/replicas/ID/run"
    return refusal(request.scope, 409, f"each replica has a run of its own; ask for {paths}")


def list_of_pages(names: Iterable[str]) -> Response:
    items = "".join(f'<li><a href="replicas/{name}/ui">Replica {name}</a></li>' for name in names)
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Paceline</title>
<body style="font: 1rem/1.8 system-ui, sans-serif; max-width: 36rem; margin: 3rem auto">
<h1>Paceline</h1>
<p>Each replica forms its own batches, so each has its own page.</p>
{f"<ul>{items}</ul>" if items else "<p>None is running just now.</p>"}
</html>
"""
    return HTMLResponse(page, headers={"Cache-Control": "no-cache", "X-Frame-Options": "DENY"})
