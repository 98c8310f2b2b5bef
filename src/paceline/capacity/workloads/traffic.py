"""Synthetic traffic: an open loop at a rate, or a closed loop of clients who think."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate
from random import Random
from typing import Annotated, Literal

from pydantic import Field, GetPydanticSchema, PlainValidator, SkipValidation

from paceline.capacity.workloads.workload import MOST_QUESTIONS, QUESTION_TOKENS, Call, Workload
from paceline.capacity.workloads.workload_files import with_prompts
from paceline.constraints import ANY_CASE, AS_TEXT, Count, Duration, Factor, broken_rule, checked
from paceline.errors import PacelineError
from paceline.telemetry.words import flag

_BURST_SHAPE = 1 / 9  # gamma pauses of this shape vary three times as much as Poisson's

_PAUSES: dict[str, Callable[[Random, float], float]] = {
    "poisson": lambda random, mean: random.expovariate(1) * mean,
    "bursty": lambda random, mean: random.gammavariate(_BURST_SHAPE, 1 / _BURST_SHAPE) * mean,
    "constant": lambda random, mean: mean,
}


def _drawable(length: object) -> object:
    _lengths(length)
    return length


_AS_DURATION = GetPydanticSchema(lambda _, schema_of: schema_of(Duration))
_Length = Annotated[int | str, PlainValidator(_drawable)]


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Describes synthetic requests. Give `rate` for an open loop or `clients` for a closed one.

    A length is a number, a uniform range such as "50-200", "exp:MEAN" or "lognormal:MEDIAN:SIGMA".
    `arrivals` shapes the pauses: between arrivals, or a client's thinking after each answer.
    With `questions` each request is a decision, and `prompts` are real texts to take in turn.
    """

    rate: Factor | None = None
    clients: Count | None = None
    think_time: Annotated[float | str, _AS_DURATION] = 0.0
    arrivals: Annotated[Literal["poisson", "bursty", "constant"], ANY_CASE] = "poisson"
    requests: Annotated[int, Field(ge=1, le=10_000_000), AS_TEXT] = 200
    prompt_tokens: _Length = 96
    output_tokens: _Length = 48
    questions: Annotated[int, Field(ge=0, le=MOST_QUESTIONS), AS_TEXT] = 0
    prompts: SkipValidation[Sequence[str]] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if (self.rate is None) == (self.clients is None):
            raise PacelineError("synthetic traffic needs --rate or --clients, and not both")
        for member in fields(self):
            name, value = member.name, getattr(self, member.name)
            if value is not member.default:
                object.__setattr__(self, name, checked(flag(name), member.type, value))
        if self.rate is not None and self.think_time:
            raise PacelineError("--think-time needs --clients; at a --rate nobody waits to send")
        if isinstance(self.prompts, str) or not all(isinstance(p, str) and p for p in self.prompts):
            raise PacelineError("prompts must be a list of texts, none of them empty")


def generate(traffic: Traffic, seed: int) -> Workload:
    """Draw the requests. Each quantity has its own stream, so changing one leaves the others be."""
    times, prompts, outputs = (Random(f"{seed} {name}") for name in ("time", "prompt", "output"))
    prompt, output = _lengths(traffic.prompt_tokens), _lengths(traffic.output_tokens)
    mean_pause = 1 / traffic.rate if traffic.rate else float(traffic.think_time)
    pauses = [_PAUSES[traffic.arrivals](times, mean_pause) for _ in range(traffic.requests)]
    if traffic.rate:
        arrivals = list(accumulate(pauses[1:], initial=0.0))
        name = f"{traffic.arrivals} arrivals, {traffic.rate:g} a second"
    else:
        arrivals = pauses
        name = f"closed loop, clients {traffic.clients}, think time {mean_pause:g}s"
    name += (
        ", real prompts"
        if traffic.prompts
        else f", {traffic.prompt_tokens} token{'s' * (str(traffic.prompt_tokens) != '1')} in"
    )
    calls = [
        Call(
            id=str(number),
            arrival=arrival,
            prompt_tokens=prompt(prompts),
            output_tokens=(output_tokens := output(outputs)),
            max_tokens=output_tokens,
        )
        for number, arrival in enumerate(arrivals, 1)
    ]
    if not traffic.questions:
        name += f", {traffic.output_tokens} out"
    else:
        name += f", questions {traffic.questions}"
        questions = (QUESTION_TOKENS,) * traffic.questions
        calls = [replace(c, questions=questions, output_tokens=1, max_tokens=1) for c in calls]
    if traffic.prompts:
        calls = with_prompts(calls, traffic.prompts)
    return Workload(calls, name, clients=traffic.clients)


def _lengths(description: object) -> Callable[[Random], int]:
    """A function that draws lengths of at least one token."""
    text, size = str(description).strip().lower(), r"([1-9][0-9]{0,8})"
    if found := re.fullmatch(rf"{size}(?:-{size})?", text):
        least, most = int(found[1]), int(found[2] or found[1])
        if least <= most:
            return lambda random: random.randint(least, most)
    if found := re.fullmatch(rf"exp:{size}", text):
        mean = int(found[1])
        return lambda random: max(1, round(random.expovariate(1 / mean)))
    if found := re.fullmatch(rf"lognormal:{size}:([0-9](?:\.[0-9]+)?)", text):
        centre, sigma = math.log(int(found[1])), float(found[2])
        return lambda random: max(1, round(random.lognormvariate(centre, sigma)))
    raise broken_rule("must be a length such as 96, 50-200, exp:100 or lognormal:100:0.8")
