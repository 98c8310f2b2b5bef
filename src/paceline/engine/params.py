"""How a request samples and where it stops. HTTP and Python are both checked here."""

import operator
import re
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, NoReturn

from paceline.errors import InvalidRequest
from paceline.records import Draw

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 32
MAX_STOP_CHARACTERS = 256
MAX_BIASED_TOKENS = 1024

# Below these, a draw is the likeliest token in all but name, and float32 would lose the value.
_LEAST_TEMPERATURE = 1e-5
_LEAST_TOP_P = 1e-6


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How to choose an answer's tokens and when to end it. A bad value raises `InvalidRequest`."""

    max_tokens: int | None = None  # None runs to an end token, or to the end of the context
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps every token
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] = ()
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # alternatives to report beside each token; None reports nothing
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        clean: dict[str, Any] = {
            "temperature": _number("temperature", self.temperature, 0, 100),
            "top_p": _number("top_p", self.top_p, 0, 1),
            "top_k": _whole("top_k", self.top_k, -1, 2**31 - 1),
            "min_p": _number("min_p", self.min_p, 0, 1),
            "n": _whole("n", self.n, 1, MAX_CHOICES),
            "stop": _stops(self.stop),
            "presence_penalty": _number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": _number("frequency_penalty", self.frequency_penalty, -2, 2),
            "repetition_penalty": _number("repetition_penalty", self.repetition_penalty, 0.01, 100),
            "logit_bias": _biases(self.logit_bias),
        }
        if self.max_tokens is not None:
            clean["max_tokens"] = _whole("max_tokens", self.max_tokens, 1, None)
        if self.seed is not None:
            clean["seed"] = _whole("seed", self.seed, -(2**63), 2**64 - 1)
        if self.logprobs is not None:
            clean["logprobs"] = _whole("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if not isinstance(self.ignore_eos, bool):
            _refuse("ignore_eos", "must be true or false", self.ignore_eos)
        for name, value in clean.items():
            object.__setattr__(self, name, value)


def draws(params: SamplingParams) -> list[Draw]:
    """One draw for each of a request's choices."""
    greedy = params.temperature < _LEAST_TEMPERATURE or params.top_p < _LEAST_TOP_P
    seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
    return [
        Draw(
            temperature=0.0 if greedy else params.temperature,
            top_k=max(params.top_k, 0),
            top_p=1.0 if greedy else params.top_p,
            min_p=params.min_p,
            seed=seed,
            choice=choice,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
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
