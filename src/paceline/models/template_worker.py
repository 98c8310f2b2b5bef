"""The process that renders chat templates: a line of JSON in, and a line out. See template.py.

It is run as a script, and imports nothing of Paceline's, so that it starts quickly.
"""

import json
import resource
import signal
import sys
import time
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


def _serve(max_memory_bytes: int) -> None:
    if sys.platform == "linux":  # macOS does not enforce it
        resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, whatever it is doing
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # if the server is gone, end in silence
    # A supervisor may signal all of a server's processes, and the server still has requests to end.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for line in sys.stdin.buffer:
        source, variables, max_seconds, max_characters = json.loads(line)
        began = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, max_seconds)  # counts only the CPU time that we get
        text, problem = _render(source, variables)
        signal.setitimer(signal.ITIMER_PROF, 0)
        if len(text) + len(problem) > max_characters:
            text, problem = "", f"writes more than {max_characters:,} characters for these messages"
        print(json.dumps([text, problem, time.process_time() - began]), flush=True)


def _render(source: str, variables: dict[str, Any]) -> tuple[str, str]:
    """The prompt, or else what the template did wrong."""
    try:
        return _compiled(source).render(variables), ""
    except jinja2.TemplateSyntaxError as error:
        return "", f"is broken at line {error.lineno}: {error.message}"
    except MemoryError:
        return "", f"needs more than {int(sys.argv[1]) >> 20} MiB of memory for these messages"
    except Exception as error:  # a template can fail in every way that Python can
        return "", f"refuses these messages: {error}"


@lru_cache
def _compiled(source: str) -> jinja2.Template:
    """Set up as in transformers, since that is what the model was trained on."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return sandbox.from_string(source)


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


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
