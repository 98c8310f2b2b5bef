"""The OpenAPI document.

Routes read and write their own JSON, so they name their shapes here. The schemas are built when
the document is first asked for, which keeps them out of the launch.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter

from paceline.protocols.openai.shapes import ErrorReply

_SCHEMAS = "#/components/schemas/"
_shapes: dict[str, type] = {}


def documented(reply: type, body: type | None = None, chunk: type | None = None) -> dict[str, Any]:
    """The arguments for a route that takes `body`, and gives `reply` or a stream of `chunk`."""
    success = _content(reply) | (_content(chunk, "text/event-stream") if chunk else {})
    failure = {"description": "An error", "content": _content(ErrorReply)}
    arguments: dict[str, Any] = {"responses": {200: {"content": success}, "default": failure}}
    if body:
        arguments["openapi_extra"] = {"requestBody": {"required": True, "content": _content(body)}}
    return arguments


def describe_api(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema is None:
        _, schemas = TypeAdapter.json_schemas(
            [(name, "validation", TypeAdapter(shape)) for name, shape in _shapes.items()],
            ref_template=_SCHEMAS + "{model}",
        )
        document = get_openapi(
            title=app.title, version=app.version, summary=app.summary, routes=app.routes
        )
        document["components"] = {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        }
        document["security"] = [{}, {"key": []}]  # needed only with --api-key
        app.openapi_schema = document
    return app.openapi_schema


def _content(shape: type, media_type: str = "application/json") -> dict[str, Any]:
    _shapes[shape.__name__] = shape
    return {media_type: {"schema": {"$ref": _SCHEMAS + shape.__name__}}}
