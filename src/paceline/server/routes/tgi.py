"""TGI's routes."""

from functools import partial
from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from paceline.engine.engine import Engine
from paceline.engine.engines import Engines
from paceline.engine.inputs.params import MAX_CHOICES, MAX_STOPS
from paceline.engine.outputs import Completion
from paceline.protocols.openai.requests import MAX_CHOICES_OF_A_LIST
from paceline.protocols.openai.shapes import RequestTiming
from paceline.protocols.tgi.replies import TgiReply
from paceline.protocols.tgi.requests import GenerateRequest
from paceline.protocols.tgi.shapes import Generation, GenerationEvent, Info, TgiError
from paceline.server.flow import Exchange, Flow
from paceline.server.http.responses import json_response, server_timing
from paceline.server.relay import Relay
from paceline.server.routes.reference import documented


def tgi_routes(engines: Engines, relay: Relay) -> APIRouter:
    router, flow = APIRouter(), Flow(engines, relay)
    shaped = partial(documented, body=GenerateRequest, error=TgiError)

    @router.post("/", **shaped(list[Generation], chunk=GenerationEvent))
    async def generate_or_stream(request: Request) -> Response:
        """Where Hugging Face's clients post: a list of one answer, or with `stream` a stream."""
        return await flow.serve(request, partial(_exchange, request))

    @router.post("/generate", **shaped(Generation))
    async def generate(request: Request) -> Response:
        """Continue a text."""
        return await flow.serve(request, partial(_exchange, request))

    @router.post("/generate_stream", response_class=Response, **shaped(None, chunk=GenerationEvent))
    async def generate_stream(request: Request) -> Response:
        """Continue a text, with one event for each token."""
        return await flow.serve(request, partial(_exchange, request))

    @router.get("/info", **documented(Info, error=TgiError))
    async def info() -> Response:
        """The model and the limits."""
        return json_response(_info(engines.usual))

    return router


def _exchange(request: Request, engine: Engine, body: bytes, received: float) -> Exchange:
    parsed, path = GenerateRequest.parse(body), request.scope["path"]
    at_root = path == "/"
    stream = parsed.stream if at_root else path == "/generate_stream"
    opening = parsed.opening(by_default=at_root)
    submission = parsed.submission(engine, received, stream)
    reply = TgiReply(parsed, submission, engine.model, opening)
    headers = {
        "X-Request-Id": submission.id,
        "X-Compute-Type": engine.device,
        "X-Compute-Characters": str(len(parsed.inputs)),
    }

    def whole(completion: Completion) -> Response:
        document, answer = reply.whole(completion)
        measured = _measures(len(submission.prompt), len(answer.tokens), document["timing"])
        return json_response([document] if at_root else document, headers=headers | measured)

    return Exchange(submission, whole, reply.event, headers)


def _measures(prompt_tokens: int, generated_tokens: int, timing: RequestTiming) -> dict[str, str]:
    """TGI's headers. Its inference runs from the first step to the last, pauses included."""
    inference_ms = timing["prefill_ms"] + timing["decode_ms"] + timing["paused_ms"]
    whole_numbers = {
        "X-Total-Time": timing["total_ms"],
        "X-Validation-Time": timing["other_ms"],
        "X-Queue-Time": timing["queue_ms"],
        "X-Inference-Time": inference_ms,
        "X-Time-Per-Token": inference_ms / generated_tokens,
        "X-Prompt-Tokens": prompt_tokens,
        "X-Generated-Tokens": generated_tokens,
    }
    return {
        **{name: str(int(value)) for name, value in whole_numbers.items()},
        "X-Compute-Time": f"{timing['total_ms'] / 1000:.6f}",
        **server_timing(timing),
    }


def _info(engine: Engine) -> Info:
    folder = engine.model.folder
    return {
        "model_id": engine.name,
        # The Hugging Face cache names a snapshot's folder after its commit.
        "model_sha": folder.name if folder.parent.name == "snapshots" else None,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": engine.config.max_concurrent_requests,
        "max_best_of": MAX_CHOICES,
        "max_stop_sequences": MAX_STOPS,
        "max_input_tokens": engine.max_model_len - 1,
        "max_total_tokens": engine.max_model_len,
        "validation_workers": 1,
        "max_client_batch_size": MAX_CHOICES_OF_A_LIST,
        "router": "paceline",
        "version": version("paceline"),
        "sha": None,
        "docker_label": None,
    }
