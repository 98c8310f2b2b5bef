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
_schemas: dict[Any, dict[str, Any]] = {}  # by shape: the routes hold these, still empty


def documented(
    reply: Any,
    body: Any = None,
    chunk: Any = None,
    error: Any = ErrorReply,
    stream_type: str = "text/event-stream",
) -> dict[str, Any]:
    """The arguments for a route that takes `body`, and gives `reply` or a stream of `chunk`."""
    success = _content(reply) | _content(chunk, stream_type)
    failure = {"description": "An error", "content": _content(error)}
    arguments: dict[str, Any] = {"responses": {200: {"content": success}, "default": failure}}
    if body:
        arguments["openapi_extra"] = {"requestBody": {"required": True, "content": _content(body)}}
    return arguments


def describe_api(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema is None:
        built, schemas = TypeAdapter.json_schemas(
            [(shape, "validation", TypeAdapter(shape)) for shape in _schemas],
            ref_template=_SCHEMAS + "{model}",
        )
        for (shape, _), schema in built.items():
            _schemas[shape].update(schema)
        document = get_openapi(
            title=app.title, version=app.version, summary=app.summary, routes=app.routes
        )
        fastapis_own = document.get("components", {}).get("schemas", {})
        document["components"] = {
            "schemas": fastapis_own | schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        }
        document["security"] = [{}, {"key": []}]  # needed only with --api-key
        app.openapi_schema = document
    return app.openapi_schema


def _content(shape: Any, media_type: str = "application/json") -> dict[str, Any]:
    if shape is None:
        return {}
    schema: dict[str, Any] = _schemas.setdefault(shape, {})
    return {media_type: {"schema": schema}}
