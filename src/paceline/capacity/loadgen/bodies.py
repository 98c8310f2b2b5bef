"""Turns a workload's calls into request bodies, with no tokenizer."""

from dataclasses import dataclass
from random import Random
from typing import Any

from paceline.capacity.loadgen.remote import CHAT, COMPLETIONS, DECISIONS
from paceline.capacity.workloads.workload import Call

# Common enough to be one token each in any vocabulary that was made for English.
_WORDS = """
    time year people way day man thing life child world school state family group country problem
    hand part place case week company system program question work number night point home water
    room mother area money story fact month right study book eye job word business issue side kind
    head house service friend father power hour game line end member law car city name team idea
    body back parent face level office door health person art war history party result change
    morning reason research girl moment air teacher force food road table tree light field
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Bodies:
    """The form of request that one server accepts. Overheads are tokens that it adds."""

    model: str
    route: str = COMPLETIONS
    stream: bool = True
    extensions: bool = True  # whether it takes `ignore_eos` and `stream_options`
    prompt_overhead: int = 0
    state_overhead: int = 0
    question_overhead: int = 0

    def of(self, call: Call, salt: str) -> tuple[str, dict[str, Any]]:
        """A route and a body.

        `salt` changes every prompt, so that a run gets no prefix-cache hits from an earlier one.
        """
        if call.questions:
            return DECISIONS, self._decision(call, salt)
        text = _text(call, salt, self.prompt_overhead)
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": min(call.output_tokens, call.max_tokens),
            "temperature": 0,
            "stream": self.stream,
        }
        if call.text is None:  # or its answer would loop, and drafts would flatter the server
            body["frequency_penalty"] = 2
        route = self.route
        if call.system_tokens and call.text is None:  # only so can different users share them
            route, words = CHAT, text.split(" ")
            parts = {"system": words[: call.system_tokens], "user": words[call.system_tokens :]}
            body["messages"] = [{"role": who, "content": " ".join(it)} for who, it in parts.items()]
        elif route == CHAT:
            body["messages"] = [{"role": "user", "content": text}]
        else:
            body["prompt"] = text
        if self.extensions:
            body["ignore_eos"] = True
            if self.stream:
                body["stream_options"] = {"include_usage": True}
        if call.service_tier == "flex":
            body["service_tier"] = "flex"
        if call.user:
            body["user"] = call.user
        return route, body

    def _decision(self, call: Call, salt: str) -> dict[str, Any]:
        questions = {
            f"q{number}": {
                "type": "noul",
                "instructions": " ".join(
                    _words(f"{salt} {call.id} {number}", max(1, tokens - self.question_overhead))
                ),
            }
            for number, tokens in enumerate(call.questions, 1)
        }
        state = _text(call, salt, self.state_overhead)
        return {"model": self.model, "state": state, "questions": questions}


def _text(call: Call, salt: str, overhead: int) -> str:
    if call.text is not None:
        return f"[{salt}] {call.text}"
    words = [word for part, tokens in call.prefix for word in _words(f"{salt} {part}", tokens)]
    words += _words(f"{salt} own {call.id}", call.prompt_tokens - len(words))
    # What the server adds, a template or a start token, stands in for the first words.
    return " ".join(words[min(overhead, len(words) - 1) :])


def _words(seed: str, count: int) -> list[str]:
    return Random(seed.encode(errors="surrogatepass")).choices(_WORDS, k=count)
