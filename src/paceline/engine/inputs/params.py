"""How a request samples and where it stops. HTTP and Python are both checked here."""

import operator
import re
import reprlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NoReturn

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


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How to choose an answer's tokens and when to end it. A bad value raises `InvalidRequest`.

    Left at None, `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` are those of
    the model's `generation_config.json`, or else change nothing.
    """

    max_tokens: int | None = None  # None runs to an end token, or to the end of the context
    min_tokens: int = 0  # how many tokens come before any that can end the answer
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 or -1 keeps every token
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # alternatives to report beside each token; None reports nothing
    prompt_logprobs: int | None = None  # the same, for each of the prompt's tokens but the first
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | None = None  # the answer is JSON that is valid under it
    regex: str | None = None  # the whole answer matches it

    def __post_init__(self) -> None:
        clean: dict[str, Any] = {
            "min_tokens": _whole("min_tokens", self.min_tokens, 0, None),
            "n": _whole("n", self.n, 1, MAX_CHOICES),
            "stop": _stops(self.stop),
            "stop_token_ids": _stop_tokens(self.stop_token_ids),
            "presence_penalty": _number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": _number("frequency_penalty", self.frequency_penalty, -2, 2),
            "logit_bias": _biases(self.logit_bias),
        }
        for name, check, least, most in _OPTIONAL:
            if (value := getattr(self, name)) is not None:
                clean[name] = check(name, value, least, most)
        for name in ("ignore_eos", "include_stop_str_in_output"):
            if not isinstance(value := getattr(self, name), bool):
                _refuse(name, "must be true or false", value)
        for name, value in clean.items():
            object.__setattr__(self, name, value)
        if self.max_tokens and self.min_tokens > self.max_tokens:
            _refuse("min_tokens", f"cannot exceed the limit of {self.max_tokens}", self.min_tokens)
        if self.regex is not None and self.json_schema is not None:
            _refuse("regex", "cannot be given with json_schema", self.regex)
        grammar_of(self)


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


def _refuse(name: str, rule: str, value: object) -> NoReturn:
    raise InvalidRequest(f"{name} {rule}; got {reprlib.repr(value)}", name)


def _number(name: str, value: Any, least: float, most: float) -> float:
    # NaN fails both comparisons, and so is refused with everything else that is out of range.
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= value <= most:  # type: ignore[operator]
        _refuse(name, f"must be a number from {least} to {most}", value)
    return float(value)


def _whole(name: str, value: Any, least: int, most: int | None) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # sliders and some JSON encoders write 256 as 256.0
    if isinstance(value, Integral) and not isinstance(value, bool):
        whole = operator.index(value)
        if least <= whole and (most is None or whole <= most):
            return whole
    span = f"of at least {least}" if most is None else f"from {least} to {most}"
    _refuse(name, f"must be a whole number {span}", value)


_OPTIONAL: tuple[tuple[str, Callable[..., float], float, float | None], ...] = (
    ("max_tokens", _whole, 1, None),
    ("temperature", _number, 0, 100),
    ("top_p", _number, 0, 1),
    ("top_k", _whole, -1, 2**31 - 1),
    ("min_p", _number, 0, 1),
    ("seed", _whole, -(2**63), 2**64 - 1),
    ("repetition_penalty", _number, 0.01, 100),
    ("logprobs", _whole, 0, MAX_LOGPROBS),
    ("prompt_logprobs", _whole, 0, MAX_LOGPROBS),
)


def _stop_tokens(value: object) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or len(value) > MAX_STOP_TOKENS:
        _refuse("stop_token_ids", f"must be a list of at most {MAX_STOP_TOKENS} token ids", value)
    return tuple(_whole("stop_token_ids", token, 0, None) for token in value)


def _stops(value: object) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(isinstance(stop, str) for stop in stops):
        _refuse("stop", "must be a string or a list of strings", value)
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
        rule = f"takes at most {MAX_STOPS} strings of at most {MAX_STOP_CHARACTERS} characters"
        _refuse("stop", rule, value)
    return tuple(stop for stop in stops if stop)  # an empty box in a form means no stop


def _biases(value: object) -> dict[int, float]:
    if not isinstance(value, Mapping) or len(value) > MAX_BIASED_TOKENS:
        _refuse("logit_bias", f"must map at most {MAX_BIASED_TOKENS} token ids to numbers", value)
    biases = {}
    for token, bias in value.items():
        if not re.fullmatch(r"[0-9]{1,10}", str(token)):  # JSON can only spell a key as text
            _refuse("logit_bias", "must have token ids as its keys", token)
        biases[int(token)] = _number("logit_bias", bias, -100, 100)
    return biases
