"""A model's chat template. It is a stranger's program, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from paceline.errors import InvalidRequest
from paceline.models.files import CHAT_TEMPLATE, read_text


class ChatTemplate:
    """Renders as transformers does, since that is what the model was trained on."""

    def __init__(
        self, folder: Path, tokenizer_config: Mapping[str, Any], named_tokens: Mapping[str, str]
    ) -> None:
        self._source = _find_source(folder, tokenizer_config)
        self._named_tokens = named_tokens

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation as a prompt, which ends where the assistant's answer begins."""
        template = self._template
        try:
            return template.render(
                self._named_tokens,
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template can fail in every way that Python can
            raise InvalidRequest(
                f"the model's chat template refuses these messages: {error}", "messages"
            ) from None

    @cached_property
    def _template(self) -> jinja2.Template:
        """Compiled on first use, so that a model with no usable template still completes text."""
        if self._source is None:
            raise InvalidRequest(
                "this model has no chat template; send a plain prompt instead of messages, "
                "or use an instruction-tuned model",
                "messages",
            )
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        try:
            return sandbox.from_string(self._source)
        except jinja2.TemplateSyntaxError as error:
            raise InvalidRequest(
                f"the model's chat template is broken at line {error.lineno}: {error.message}",
                "messages",
            ) from None


def _find_source(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    if (folder / CHAT_TEMPLATE).exists():
        return read_text(folder / CHAT_TEMPLATE)
    source = tokenizer_config.get("chat_template")
    if isinstance(source, list):  # several templates, by name
        defaults = (e for e in source if isinstance(e, dict) and e.get("name") == "default")
        source = next(defaults, {}).get("template")
    return source if isinstance(source, str) and source else None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as a plain attribute)

    def parse(self, parser: Parser) -> list[Node]:
        parser.stream.skip()
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
