"""The page's burst of sample requests.

The server makes them itself, because a browser opens only six connections to one host: the rest
would queue in the browser, unseen, and hold up the page's own polling.
"""

import asyncio
import secrets
import time
from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.engine.inputs.submission import Submission
from paceline.engine.outputs import Completion, Ending
from paceline.errors import Overloaded, PacelineError
from paceline.protocols.openai.endpoints import translate
from paceline.protocols.openai.errors import describe
from paceline.protocols.openai.requests import COMPLETIONS
from paceline.server.http.responses import json_response, wait_for_ending
from paceline.server.relay import Relay

_PAUSE_SECONDS = 0.12  # so that each is seen to join a batch that is already running
_SAMPLES = (  # a prompt, and the length of its answer
    ("Cyclists ride in a line because", 64),
    ("Three rivers of Europe are", 24),
    ("To bake a loaf of bread, first", 56),
    ("The sky is blue because", 32),
    ("Dear neighbour, I am writing about the apple tree that leans over our fence.", 48),
    ("A queue grows when", 16),
    ("Once upon a time, in a lighthouse at the far end of a cold and rocky coast,", 56),
    ("def is_prime(number):", 40),
    ("The best way to learn a language is", 24),
    ("Here is a packing list for a week of walking in the mountains in autumn:", 40),
    ("Bees make honey by", 16),
    ("The moon looks larger near the horizon since", 32),
)


def burst_routes(
    engines: Engines, relay: Relay, count_refusal: Callable[[int, str], None]
) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    async def send(
        request: Request, engine: Engine, number: int, prompt: str, tokens: int
    ) -> Ending:
        await asyncio.sleep(number * _PAUSE_SECONDS)
        try:
            inbox = relay.open(engine, _submission(engine, prompt, tokens))
        except PacelineError as refusal:
            if isinstance(refusal, Overloaded):
                engine.history.add_refusal(time.monotonic())
            status, _ = describe(refusal)
            count_refusal(status, engine.name if len(engines) > 1 else "")
            return refusal
        return await wait_for_ending(relay, inbox, request)

    @router.post("/ui/burst")
    async def burst(request: Request, model: str | None = None) -> Response:
        engine = engines.choose(model, task=None)
        sending = (send(request, engine, number, *sample) for number, sample in enumerate(_SAMPLES))
        endings = await asyncio.gather(*sending)
        errors = [str(ending) for ending in endings if not isinstance(ending, Completion)]
        problem = f"{len(errors)} of {len(endings)} failed: {errors[0]}" if errors else ""
        return json_response({"problem": problem})

    return router


def _submission(engine: Engine, prompt: str, length: int) -> Submission:
    """For a model that gives no answers, `length` is the number of texts."""
    now, id, texts = time.monotonic(), secrets.token_hex(12), [prompt] * length
    if engine.model.task == "embed":
        return engine.texts.embedding(texts, f"embd-{id}", now, truncate=True)
    if engine.model.task == "rerank":
        return engine.texts.reranking("Why?", texts, f"rerank-{id}", now, truncate=True)
    body = {"prompt": prompt, "max_tokens": length, "ignore_eos": True}
    return translate(COMPLETIONS, body, engine, now).submission
