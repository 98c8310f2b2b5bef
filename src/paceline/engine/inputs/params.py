"""How a request samples and where it stops. HTTP and Python are both checked here."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from paceline.constraints import (
    INT32_MAX,
    NUMBER,
    UINT64_MAX,
    WHOLE,
    Probability,
    RepetitionPenalty,
    Temperature,
    TopK,
    at_most,
    checked_field,
)
from paceline.engine.decoding.grammar import Grammar, json_grammar, regex_grammar
from paceline.errors import InvalidRequest
from paceline.records import Draw

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 256
MAX_BIASED_TOKENS = MAX_STOP_TOKENS = 1024

# Below these, a draw is the likeliest token in all but name, and float32 would lose the value.
_LEAST_TEMPERATURE = 1e-5
_LEAST_TOP_P = 1e-6


def _stop_strings(stop: str | Sequence[str]) -> tuple[str, ...]:
    """An empty string is dropped: it comes from an empty box in a form, and means no stop."""
    return tuple(filter(None, [stop] if isinstance(stop, str) else stop))


def _none_for_minus_one(value: object) -> object:
    """llama.cpp's and vLLM's clients send -1 for no limit, and for no seed."""
    return None if type(value) in (int, float) and value == -1 else value


MaxTokens = Annotated[int, Field(ge=1), WHOLE]
MinTokens = Annotated[int, Field(ge=0), WHOLE]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES), WHOLE]
SamplingSeed = Annotated[int, Field(ge=-(2**63), le=UINT64_MAX), WHOLE]
Penalty = Annotated[float, Field(ge=-2, le=2), NUMBER]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), WHOLE]

_Stop = Annotated[str, Field(strict=True, max_length=MAX_STOP_CHARACTERS)]
_Stops = Annotated[
    _Stop | Sequence[_Stop],
    Field(
        description=f"a string of at most {MAX_STOP_CHARACTERS} characters, "
        f"or a list of at most {MAX_STOPS} of them"
    ),
    at_most(MAX_STOPS),
    AfterValidator(_stop_strings),
]
_StopTokens = Annotated[
    Sequence[Annotated[int, Field(ge=0), WHOLE]],
    Field(description=f"a list of at most {MAX_STOP_TOKENS} token ids"),
    at_most(MAX_STOP_TOKENS),
    AfterValidator(tuple),
]
_MAX_BIAS = 100
_Biases = Annotated[
    Mapping[
        Annotated[int, Field(ge=0, le=INT32_MAX), BeforeValidator(str)],  # JSON keys are text
        Annotated[float, Field(ge=-_MAX_BIAS, le=_MAX_BIAS), NUMBER],
    ],
    Field(
        description=f"a map of at most {MAX_BIASED_TOKENS} token ids to numbers "
        f"from -{_MAX_BIAS} to {_MAX_BIAS}"
    ),
    at_most(MAX_BIASED_TOKENS),
    AfterValidator(dict),
]


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How to choose an answer's tokens and when to end it. A bad value raises `InvalidRequest`.

    Left at None, `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` are those of
    the model's `generation_config.json`, or else change nothing.
    """

    max_tokens: MaxTokens | None = None  # None runs to an end token, or to the end of the context
    min_tokens: MinTokens = 0  # how many tokens come before any that can end the answer
    temperature: Temperature | None = None  # 0 is greedy
    top_p: Probability | None = None
    top_k: TopK | None = None  # 0 or -1 keeps every token
    min_p: Probability | None = None
    seed: SamplingSeed | None = None
    n: Choices = 1
    stop: _Stops = ()
    stop_token_ids: _StopTokens = ()
    include_stop_str_in_output: StrictBool = False
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: _Biases = field(default_factory=dict)
    logprobs: TopLogprobs | None = None  # alternatives beside each token; None reports nothing
    prompt_logprobs: TopLogprobs | None = None  # the same, for the prompt's tokens but the first
    ignore_eos: StrictBool = False
    json_schema: Mapping[str, Any] | None = None  # the answer is JSON that is valid under it
    regex: str | None = None  # the whole answer matches it

    def __post_init__(self) -> None:
        for name in ("max_tokens", "seed"):
            object.__setattr__(self, name, _none_for_minus_one(getattr(self, name)))
        for member in _CONSTRAINED:
            name, value = member.name, getattr(self, member.name)
            if value is not member.default:
                object.__setattr__(self, name, checked_field(name, member.type, value))
        if self.max_tokens and self.min_tokens > self.max_tokens:
            rule = f"min_tokens cannot exceed the limit of {self.max_tokens}"
            raise InvalidRequest(f"{rule}; got {self.min_tokens}", "min_tokens")
        if self.regex is not None and self.json_schema is not None:
            raise InvalidRequest("regex cannot be given with json_schema", "regex")
        grammar_of(self)


# The other two are checked by making their grammar.
_CONSTRAINED = [it for it in fields(SamplingParams) if it.name not in ("json_schema", "regex")]


def grammar_of(params: SamplingParams) -> Grammar | None:
    if params.json_schema is not None:
        return json_grammar(params.json_schema, "json_schema")
    return None if params.regex is None else regex_grammar(params.regex, "regex")


def draws(params: SamplingParams, model_defaults: Mapping[str, float]) -> list[Draw]:
    """One draw for each of a prompt's choices."""

    def setting(name: str, neutral: float) -> float:
        given: float | None = getattr(params, name)
        return model_defaults.get(name, neutral) if given is None else given

    temperature, top_p = setting("temperature", 1.0), setting("top_p", 1.0)
    greedy = temperature < _LEAST_TEMPERATURE or top_p < _LEAST_TOP_P
    seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
    return [
        Draw(
            temperature=0.0 if greedy else temperature,
            top_k=max(int(setting("top_k", 0)), 0),
            top_p=1.0 if greedy else top_p,
            min_p=setting("min_p", 0.0),
            seed=seed,
            choice=choice,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=setting("repetition_penalty", 1.0),
            logit_bias=params.logit_bias,
            logprobs=params.logprobs,
        )
        for choice in range(params.n)
    ]
