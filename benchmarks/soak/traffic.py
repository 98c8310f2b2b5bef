"""What the soak sends: good requests in every protocol, clients that leave, mistakes and jobs."""

import itertools
import json
import random
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

CHAT, TEXT, DECIDE = "/v1/chat/completions", "/v1/completions", "/v1/systemone"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
OLLAMA_CHAT, OLLAMA_GENERATE, OLLAMA_EMBED = "/api/chat", "/api/generate", "/api/embed"
# Served beside the model that generates. No request names one, so its route chooses.
OTHER_MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
CACHE_TOKENS = 640
PRIVATE_WORD = "zebrafinch"  # is in every prompt, and must never be in the log

Stage = Literal["in headers", "in body", "at once", "while waiting", "in reply", "without reading"]
STAGES: tuple[Stage, ...] = get_args(Stage)

_WORDS = (
    *("the", "a", "river", "bread", "winter", "map", "quiet", "engine", "garden", "seven", "and"),
    *("runs", "under", "blue", "café", "🚲", "東京", "<|im_end|>", "letter", "why", "old", "sea,"),
)
_SYSTEM_PROMPTS = ("Be brief.", "You are a patient guide to a small town by the sea. " * 3)
_SCHEMA = {
    "type": "object",
    "properties": {"mood": {"enum": ["calm", "cross"]}, "stars": {"type": "integer"}},
    "required": ["mood", "stars"],
    "additionalProperties": False,
}
_QUESTIONS = {
    "water": {"type": "noul", "instructions": "Is it about water?"},
    "topic": {"type": "choice", "criteria": {"food": "meals", "travel": "trips"}},
    "mood": {"type": "score", "criteria": ["sad", "glad"]},
}


@dataclass(frozen=True, slots=True)
class Ask:
    kind: str
    path: str
    body: bytes | None = None  # None is a GET
    status: int = 200  # that it is owed, unless the queue is full
    headers: str = ""
    leaves: Stage | None = None
    patience_seconds: float = 0.0  # of a client that leaves while waiting, or without reading


class Traffic:
    """Every answer is greedy or seeded, so that it can be compared with a solo run."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._stages = itertools.cycle(STAGES)
        self._kinds = {
            "chat": (CHAT, self._chat),
            "chat stream": (CHAT, lambda: self._chat() | self._stream()),
            "chat with a schema": (CHAT, self._structured),
            "completion": (TEXT, self._completion),
            "completion stream": (TEXT, lambda: self._completion() | self._stream()),
            "scored prompt": (TEXT, lambda: self._completion() | {"echo": True, "logprobs": 1}),
            "response": (RESPONSES, self._response),
            "response stream": (RESPONSES, lambda: self._response() | {"stream": True}),
            "message": (MESSAGES, self._message),
            "message stream": (MESSAGES, lambda: self._message() | {"stream": True}),
            "TGI": ("/generate", self._tgi),
            "TGI stream": ("/generate_stream", self._tgi),
            "decision": (DECIDE, self._decision),
            "repetition": (TEXT, self._repetition),
            "Ollama chat": (OLLAMA_CHAT, lambda: self._ollama_chat() | {"stream": False}),
            "Ollama chat stream": (OLLAMA_CHAT, self._ollama_chat),
            "Ollama generate stream": (OLLAMA_GENERATE, self._ollama_generate),
            "Ollama embed": (OLLAMA_EMBED, lambda: {"input": self._short_texts()}),
            "embedding": (EMBED, self._embedding),
            "rerank": (RERANK, self._rerank),
        }
        self.kinds = tuple(self._kinds)

    def good(self, kind: str | None = None) -> Ask:
        kind = kind or self._random.choice(self.kinds)
        path, body = self._kinds[kind]
        return Ask(kind, path, _json(body()))

    def largest_poolings(self) -> list[Ask]:
        """Texts as long as each of the other models takes."""
        text = "word " * 600
        bodies = {EMBED: {"input": text}, RERANK: {"query": "a", "documents": [text]}}
        return [Ask("largest step", p, _json(b | {"truncate": True})) for p, b in bodies.items()]

    def leaver(self) -> Ask:
        stage = next(self._stages)
        streams = [kind for kind in self.kinds if kind.endswith("stream")]
        ask = self.good(self._random.choice(streams) if stage in STAGES[-2:] else None)
        return replace(ask, leaves=stage, patience_seconds=self._random.uniform(0, 3))

    def mistake(self) -> Ask:
        ask, pick = self.good(), self._random.choice
        assert ask.body
        body = json.loads(ask.body)
        refused = 422 if ask.path in (DECIDE, "/generate", "/generate_stream") else 400
        stop = "stop_sequences" if ask.path == MESSAGES else "stop"
        wrong = pick([{"top_k": 2**40}, {"top_p": 7}, {"temperature": float("nan")}, {stop: 5}])
        for key in body.keys() & {"parameters", "options"}:
            wrong = {key: body[key] | wrong}
        if ask.path in (EMBED, RERANK, OLLAMA_EMBED):
            wrong = {"truncate": "perhaps"}
        word = PRIVATE_WORD.encode()
        changes = [
            {"body": _json(body | wrong)},
            {"body": ask.body[: self._random.randrange(len(ask.body))]},
            {"body": ask.body.replace(word, b"many words " * CACHE_TOKENS)},
            {"body": b"[" * 10_000},
            {"headers": "Content-Encoding: gzip\r\n", "status": 400},
            {"path": "/v1/moderations", "status": 404},
        ]
        return replace(ask, **{"kind": "mistake", "status": refused, **pick(changes)})

    def job(self) -> list[Ask]:
        """The rows of one batch."""
        kinds = ["chat", "completion", "response", "decision", "embedding", "rerank"]
        kind = self._random.choice(kinds)
        return [replace(self.good(kind), kind="job row") for _ in range(6)]

    def _text(self) -> str:
        words = self._random.choices([4, 16, 48, 140], [8, 8, 3, 1])[0]
        return " ".join([*self._random.choices(_WORDS, k=words), PRIVATE_WORD])

    def _short_texts(self) -> list[str]:
        """Each fits the embedder."""
        return [self._text()[-400:] for _ in range(self._random.choice([1, 1, 3, 8]))]

    def _answer_tokens(self) -> int:
        return self._random.choices([1, 8, 24, 64], [2, 4, 4, 1])[0]

    def _sampling(self) -> dict[str, Any]:
        pick = self._random.choice
        return {
            "max_tokens": self._answer_tokens(),
            "temperature": pick([0, 0.8]),
            "seed": self._random.getrandbits(32),
            "n": pick([1, 1, 1, 1, 1, 3]),
            "stop": pick([None, None, ["e, a", ". The"]]),
            "user": pick([None, None, "a", "b"]),
        }

    def _stream(self) -> dict[str, Any]:
        return {"stream": True, "stream_options": {"include_usage": self._random.random() < 0.5}}

    def _chat(self) -> dict[str, Any]:
        system = {"role": "system", "content": self._random.choice(_SYSTEM_PROMPTS)}
        messages = [system, {"role": "user", "content": self._text()}]
        return {"messages": messages, "logprobs": self._random.random() < 0.5, **self._sampling()}

    def _structured(self) -> dict[str, Any]:
        form = {"type": "json_schema", "json_schema": {"name": "review", "schema": _SCHEMA}}
        return self._chat() | {"response_format": form, "stream": self._random.random() < 0.5}

    def _completion(self) -> dict[str, Any]:
        prompts = [self._text() for _ in range(self._random.choice([1, 1, 1, 2]))]
        return {"prompt": prompts, "logprobs": self._random.choice([None, 2]), **self._sampling()}

    def _response(self) -> dict[str, Any]:
        """None is stored: the store would grow towards its bound, and look like a leak."""
        sampling = self._sampling()
        return {
            "instructions": self._random.choice(_SYSTEM_PROMPTS),
            "input": self._text(),
            "store": False,
            "max_output_tokens": sampling["max_tokens"],
            **{key: sampling[key] for key in ("temperature", "seed", "user")},
        }

    def _message(self) -> dict[str, Any]:
        sampling = self._sampling()
        return {
            "system": self._random.choice(_SYSTEM_PROMPTS),
            "messages": [{"role": "user", "content": self._text()}],
            "stop_sequences": sampling["stop"],
            "metadata": {"user_id": sampling["user"]},
            **{key: sampling[key] for key in ("max_tokens", "temperature", "seed")},
        }

    def _tgi(self) -> dict[str, Any]:
        parameters = {
            "max_new_tokens": self._answer_tokens(),
            "do_sample": self._random.random() < 0.5,
            "seed": self._random.getrandbits(32),
            "details": True,
        }
        return {"inputs": self._text(), "parameters": parameters}

    def _repetition(self) -> dict[str, Any]:
        """Its answer repeats its prompt, so drafts from the prompt are worth verifying."""
        phrase = " ".join([*self._random.sample(_WORDS[:11], 6), PRIVATE_WORD])
        return {"prompt": f"{phrase}\n" * 4, "temperature": 0, "max_tokens": 24}

    def _ollama_options(self) -> dict[str, Any]:
        sampling = self._sampling()
        same = {key: sampling[key] for key in ("temperature", "seed", "stop")}
        return {"num_predict": sampling["max_tokens"], **same}

    def _ollama_chat(self) -> dict[str, Any]:
        chat = self._chat()
        return {key: chat[key] for key in ("messages", "logprobs")} | {
            "options": self._ollama_options()
        }

    def _ollama_generate(self) -> dict[str, Any]:
        form = self._random.choice(["", _SCHEMA])
        return {"prompt": self._text(), "format": form, "options": self._ollama_options()}

    def _embedding(self) -> dict[str, Any]:
        form = self._random.choice(["float", "base64"])
        return {"input": self._short_texts(), "encoding_format": form}

    def _rerank(self) -> dict[str, Any]:
        return {"query": self._text()[-100:], "documents": self._short_texts()}

    def _decision(self) -> dict[str, Any]:
        questions = self._random.sample(list(_QUESTIONS.items()), self._random.choice([1, 1, 2]))
        return {"model": "jev-latest", "state": self._text(), "questions": dict(questions)}


def _json(document: object) -> bytes:
    return json.dumps(document).encode()
