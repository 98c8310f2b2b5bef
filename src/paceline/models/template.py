"""A model's chat template. It is a stranger's program, so it runs in a process of its own.

Jinja's sandbox bounds neither time nor memory, and one expression such as `9 ** 9 ** 9` would hold
the GIL for minutes. No thread can be stopped in the middle of that, but a process can.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.errors import InvalidRequest, Unavailable

MAX_CPU_SECONDS = 2
MAX_CPU_MS_PER_MESSAGE = 10  # generous, since some templates look over all messages for each one
MAX_TOTAL_CPU_SECONDS = 20  # a server that is told to stop waits for the render in progress
MAX_MEMORY_BYTES = 512 * 2**20
MAX_CHARACTERS = 500_000
MAX_GROWTH = 4  # further characters of output for each of the input

_TOO_SLOW = (
    f"takes too long over these messages; it may use {MAX_CPU_SECONDS} s of CPU time, "
    f"and {MAX_CPU_MS_PER_MESSAGE} ms more for each message, up to {MAX_TOTAL_CPU_SECONDS} s"
)


@dataclass(slots=True)
class RenderBudget:
    """The CPU time that a request has left. One that renders many prompts uses it for them all."""

    seconds: float = MAX_CPU_SECONDS


class ChatTemplate:
    """Any thread may render, and waits for its turn; so an event loop must not."""

    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        self.sources = sources  # by name
        self.text = "\n".join(sources.values())
        self.named_tokens = named_tokens
        self._worker: _Worker | None = None  # until it is needed
        self._lock = threading.Lock()

    def start(self) -> None:
        """Have the process get ready meanwhile, which would cost the first render 0.1 s."""
        with self._lock:
            if self.sources and not self._worker:
                self._worker = _Worker()

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
        budget: RenderBudget | None = None,
    ) -> str:
        """The conversation as a prompt, which ends where the assistant's answer begins."""
        source = (tools and self.sources.get("tool_use")) or self.sources.get("default")
        if not source:
            raise InvalidRequest(
                "this model has no chat template; send a plain prompt instead of messages, "
                "or use an instruction-tuned model",
                "messages",
            )
        given = {
            "add_generation_prompt": True,
            "documents": None,
            **self.named_tokens,
            **variables,
            "messages": messages,
            "tools": tools or None,
        }
        budget = budget or RenderBudget()
        earned_seconds = len(messages) * MAX_CPU_MS_PER_MESSAGE / 1000
        budget.seconds = min(budget.seconds + earned_seconds, MAX_TOTAL_CPU_SECONDS)
        max_characters = MAX_CHARACTERS + MAX_GROWTH * len(json.dumps(given, default=str))
        with self._lock:
            # An interrupted exchange loses its worker, whose late reply would go to the next one.
            worker, self._worker = self._worker, None
            if not (worker and worker.is_alive()):
                worker = _Worker()
            text, problem, seconds = worker.ask(source, given, budget.seconds, max_characters)
            self._worker = worker
        budget.seconds -= seconds
        if problem or budget.seconds < 0:
            raise InvalidRequest(f"the model's chat template {problem or _TOO_SLOW}", "messages")
        return text


class _Worker:
    """A running template_worker.py. It ends with this object, or with this process."""

    def __init__(self) -> None:
        script = Path(__file__).with_name("template_worker.py")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", script, str(MAX_MEMORY_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        except OSError as error:
            raise Unavailable(f"cannot start a process for the chat template: {error}") from None
        weakref.finalize(self, _stop, self._process)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, *request: object) -> tuple[str, str, float]:
        """The prompt, the problem if there was one, and the CPU time that it took."""
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
            self._process.stdin.flush()
        if (line := self._process.stdout.readline()).endswith(b"\n"):
            text, problem, seconds = json.loads(line)
            return text, problem, seconds
        if (status := self._process.wait()) == -signal.SIGPROF:
            return "", _TOO_SLOW, 0
        raise Unavailable(f"the chat template's process ended with status {status}; try again")


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:  # which closes the pipes, and waits
        process.kill()
