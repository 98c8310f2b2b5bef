"""`paceline chat`."""

import sys
from contextlib import ExitStack
from typing import Annotated

import typer

from paceline.cli.options import Value, option, with_settings
from paceline.engine import DEFAULT_MODEL
from paceline.errors import PacelineError
from paceline.settings import MODEL_VARIABLE, Settings

_LOCAL_OPTIONS = ("device", "threads", "quantization", "max_model_len", "draft_model")
_TARGET_HELP = f"A model to run here, or the URL of a server. Default {DEFAULT_MODEL}."


@with_settings("api_key", *_LOCAL_OPTIONS)
def chat(
    target: Annotated[
        str,
        typer.Argument(
            metavar="[MODEL or URL]", help=_TARGET_HELP, envvar=MODEL_VARIABLE, show_default=False
        ),
    ] = DEFAULT_MODEL,
    model: Annotated[Value, option("NAME", "Which of the server's models.", "--model")] = None,
    system: Annotated[Value, option("TEXT", "A system message.")] = None,
    temperature: Annotated[float | None, option("T", "Default: the model's own.")] = None,
    max_tokens: Annotated[int | None, option("N", "The longest reply. Default: no limit.")] = None,
    no_thinking: Annotated[bool, option(None, "Answer with no thought.", "--no-thinking")] = False,
    *,
    settings: Settings,
) -> None:
    """Chat in the terminal. Piped input is one message, and its answer is the output."""
    from paceline.cli.chat.partners import LocalModel, Partner, ServedModel
    from paceline.cli.chat.session import Session, piped_message
    from paceline.engine.inputs.params import SamplingParams

    params = SamplingParams(temperature=temperature, max_tokens=max_tokens)
    if model and "://" not in target:
        raise PacelineError(
            f"--model goes with a server's URL; to run it here: paceline chat {model}"
        )
    message = None if sys.stdin.isatty() else piped_message()
    with ExitStack() as opened:
        partner: Partner
        if "://" in target:
            partner = ServedModel(target, settings.api_key, model, params, not no_thinking)
        else:
            from paceline.api import LLM

            given = {name: getattr(settings, name) for name in _LOCAL_OPTIONS}
            llm = opened.enter_context(LLM(target, **given))
            partner = LocalModel(target, llm, params, not no_thinking)
        session = Session(partner, system, params.max_tokens)
        if message is None:
            session.converse()
        else:
            session.ask(message)
