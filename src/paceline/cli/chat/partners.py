"""Who answers a chat in the terminal: a model in this process, or one that a server has."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import aiohttp

from paceline.capacity.loadgen.exchange import network_problem
from paceline.capacity.loadgen.remote import CHAT, Remote
from paceline.engine.inputs.conversation import Effort, Message
from paceline.engine.inputs.params import SamplingParams
from paceline.errors import ContextExceeded, PacelineError

if TYPE_CHECKING:
    from paceline.api import LLM


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    thought: str
    finish_reason: str | None


class Partner(Protocol):
    name: str

    def reply(self, messages: Sequence[Message], take: Callable[[Token], None]) -> None:
        """Hand over each token. If Ctrl-C interrupts this, the model stops working on it."""


class LocalModel:
    def __init__(self, name: str, llm: "LLM", params: SamplingParams, thinks: bool) -> None:
        self.name = name
        self._llm = llm
        self._params = params
        self._effort: Effort | None = None if thinks else "none"

    def reply(self, messages: Sequence[Message], take: Callable[[Token], None]) -> None:
        deltas = self._llm.stream(messages, self._params, reasoning_effort=self._effort)
        with closing(deltas):
            for delta in deltas:
                take(Token(delta.text, delta.reasoning, delta.finish_reason))


class ServedModel:
    """Through OpenAI's chat route."""

    def __init__(
        self, url: str, api_key: str | None, name: str | None, params: SamplingParams, thinks: bool
    ) -> None:
        self._remote = Remote.at(url, api_key)
        names = asyncio.run(self._chat_models())  # so a wrong URL or key shows before any typing
        self.name = name or names[0]
        given = {
            "model": self.name,
            "stream": True,
            "temperature": params.temperature,
            "max_tokens": params.max_tokens,
            "reasoning_effort": None if thinks else "none",
        }
        self._body = {key: value for key, value in given.items() if value is not None}

    def reply(self, messages: Sequence[Message], take: Callable[[Token], None]) -> None:
        try:
            asyncio.run(self._stream(messages, take))
        except PacelineError:  # some of which are a `ValueError` too
            raise
        except aiohttp.ClientError as error:
            raise self._remote.unreachable(network_problem(error)) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise PacelineError(f"{self._remote.root} sent what is not a chat's reply") from None

    async def _chat_models(self) -> list[str]:
        async with self._remote.session() as session:
            listing = await self._remote.get(session, "/v1/models")
        try:
            cards = listing["data"]
            names = [str(card["id"]) for card in cards if card.get("task") in (None, "generate")]
        except (LookupError, TypeError, AttributeError):
            raise PacelineError(f"{self._remote.root} lists no models at /v1/models") from None
        if not names:
            raise PacelineError(f"{self._remote.root} has no model that can chat")
        return names

    async def _stream(self, messages: Sequence[Message], take: Callable[[Token], None]) -> None:
        url, body = self._remote.root + CHAT, self._body | {"messages": messages}
        async with (
            self._remote.session() as session,
            session.post(url, json=body, allow_redirects=False) as response,
        ):
            self._remote.check_key(response.status)
            if response.status != 200:
                raise _refusal(await response.text(errors="replace"), response.status)
            async for line in response.content:
                kind, _, data = line.decode().strip().partition(":")
                if kind != "data":
                    continue
                if data.strip() == "[DONE]":
                    return
                if "error" in (chunk := json.loads(data)):
                    raise _refusal(data, response.status)
                for choice in chunk["choices"]:
                    take(_token(choice))
        raise PacelineError("the connection closed in the middle of the reply")


def _token(choice: Mapping[str, Any]) -> Token:
    delta = choice["delta"]
    thought = delta.get("reasoning") or delta.get("reasoning_content")
    return Token(delta.get("content") or "", thought or "", choice.get("finish_reason"))


def _refusal(text: str, status: int) -> PacelineError:
    try:
        error = json.loads(text)["error"]
        kind = ContextExceeded if error.get("code") == "context_length_exceeded" else PacelineError
        return kind(str(error["message"]))
    except (ValueError, LookupError, TypeError, AttributeError):
        return PacelineError(f"HTTP {status}: {text.strip():.200}")
