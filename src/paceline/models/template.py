"""A model's chat template. It is a stranger's program, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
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
        self._sources = _find_sources(folder, tokenizer_config)
        self._named_tokens = named_tokens

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
    ) -> str:
        """The conversation as a prompt, which ends where the assistant's answer begins."""
        source = (tools and self._sources.get("tool_use")) or self._sources.get("default")
        if not source:
            raise InvalidRequest(
                "this model has no chat template; send a plain prompt instead of messages, "
                "or use an instruction-tuned model",
                "messages",
            )
        template = _compiled(source)
        given = {
            "add_generation_prompt": True,
            "documents": None,
            **self._named_tokens,
            **variables,
        }
        try:
            return template.render(given, messages=messages, tools=tools or None)
        except Exception as error:  # a template can fail in every way that Python can
            raise InvalidRequest(
                f"the model's chat template refuses these messages: {error}", "messages"
            ) from None

    @cached_property
    def takes_tools(self) -> bool:
        """Whether the model would get to see tools. Many templates pass over them in silence."""
        parameters = {"type": "object", "properties": {}}
        function = {"name": "a_probe", "description": "A tool.", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        try:
            return "a_probe" in self.render([{"role": "user", "content": "Hi"}], tools, {})
        except InvalidRequest:
            return False


def _find_sources(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """The model's templates by name. Most have only a default one."""
    if (folder / CHAT_TEMPLATE).exists():
        return {"default": read_text(folder / CHAT_TEMPLATE)}
    given = tokenizer_config.get("chat_template")
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    return {
        str(entry.get("name")): entry["template"]
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("template"), str)
    }


@lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    """Compiled on first use, so that a model with no usable template still completes text."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise InvalidRequest(
            f"the model's chat template is broken at line {error.lineno}: {error.message}",
            "messages",
        ) from None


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
