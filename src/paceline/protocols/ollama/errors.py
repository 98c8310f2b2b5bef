"""Errors in Ollama's shape."""

from paceline.errors import PacelineError
from paceline.protocols.ollama.shapes import OllamaError
from paceline.protocols.openai import errors as openai_errors


def describe(error: PacelineError) -> tuple[int, OllamaError]:
    """The status and the body that tell a client of `error`."""
    status, _ = openai_errors.describe(error)
    return status, error_reply(status, str(error))


def error_reply(status: int, message: str) -> OllamaError:
    return {"error": message}
