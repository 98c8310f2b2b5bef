"""Synthetic traffic: an open loop at a rate, or a closed loop of clients who think."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from random import Random
from typing import Literal

from paceline.capacity.workloads.workload import MOST_QUESTIONS, QUESTION_TOKENS, Call, Workload
from paceline.capacity.workloads.workload_files import with_prompts
from paceline.errors import PacelineError
from paceline.settings import checked, duration, one_of, positive_number, whole_number

_BURST_SHAPE = 1 / 9  # gamma pauses of this shape vary three times as much as Poisson's

_PAUSES: dict[str, Callable[[Random, float], float]] = {
    "poisson": lambda random, mean: random.expovariate(1) * mean,
    "bursty": lambda random, mean: random.gammavariate(_BURST_SHAPE, 1 / _BURST_SHAPE) * mean,
    "constant": lambda random, mean: mean,
}


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Describes synthetic requests. Give `rate` for an open loop or `clients` for a closed one.

    A length is a number, a uniform range such as "50-200", "exp:MEAN" or "lognormal:MEDIAN:SIGMA".
    `arrivals` shapes the pauses: between arrivals, or a client's thinking after each answer.
    With `questions` each request is a decision, and `prompts` are real texts to take in turn.
    """

    rate: float | None = None
    clients: int | None = None
    think_time: float | str = 0.0
    arrivals: Literal["poisson", "bursty", "constant"] = "poisson"
    requests: int = 200
    prompt_tokens: int | str = 96
    output_tokens: int | str = 48
    questions: int = 0
    prompts: Sequence[str] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if (self.rate is None) == (self.clients is None):
            raise PacelineError("synthetic traffic needs --rate or --clients, and not both")
        for name, parse in (
            ("rate", positive_number) if self.clients is None else ("clients", whole_number(1)),
            ("think_time", duration),
            ("arrivals", one_of(tuple(_PAUSES))),
            ("requests", whole_number(1, 10_000_000)),
            ("questions", whole_number(0, MOST_QUESTIONS)),
        ):
            value = checked("--" + name.replace("_", "-"), parse, getattr(self, name))
            object.__setattr__(self, name, value)
        if self.rate is not None and self.think_time:
            raise PacelineError("--think-time needs --clients; at a --rate nobody waits to send")
        if isinstance(self.prompts, str) or not all(isinstance(p, str) and p for p in self.prompts):
            raise PacelineError("prompts must be a list of texts, none of them empty")
        checked("--prompt-tokens", _lengths, self.prompt_tokens)
        checked("--output-tokens", _lengths, self.output_tokens)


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
    name += ", real prompts" if traffic.prompts else f", {traffic.prompt_tokens} tokens in"
    name += (
        f", questions {traffic.questions}"
        if traffic.questions
        else f", {traffic.output_tokens} out"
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
    if traffic.questions:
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
    raise ValueError("must be a length such as 96, 50-200, exp:100 or lognormal:100:0.8")
