"""The options that `simulate`, `bench` and `plan` share."""

from collections.abc import Callable, Collection
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.capacity.studies.options import TrafficOptions
from paceline.cli.options import Command, Value, Values, grouped, option

ApiKey = Annotated[Value, option("KEY", "The key of the server at a URL. Also PACELINE_API_KEY.")]
Cost = Annotated[
    Value,
    option(
        "PROFILE|TERMS",
        "A profile from `paceline calibrate`, or seconds such as step=1,prefill_step=2. "
        "Default: the server's own, or else this machine's saved profile.",
    ),
]
Latency = Annotated[Value, option("DURATION", "Budget for a whole request.")]
Percentile = Annotated[
    str, option("P", "The percentage of requests that must be inside the budget. Default 90.")
]
Headroom = Annotated[str, option("SHARE", "Capacity to keep spare. Default 30%.")]

_SOURCES = {
    "workload": Annotated[
        Value,
        typer.Argument(
            metavar="[WORKLOAD]",
            help="A workload file, a run file, an Azure, BurstGPT or Mooncake trace, or the URL of "
            "a Paceline server for its recent traffic.",
        ),
    ],
    "prompts": Annotated[
        Path | None,
        option("FILE", "Real prompts to take in turn: lines of text, JSON Lines or CSV."),
    ],
    "api_key": ApiKey,
}
_TRAFFIC = {
    "rate": ("N", "Synthetic open loop: arrivals a second."),
    "clients": ("N", "Synthetic closed loop: clients who each wait for their reply."),
    "arrivals": ("KIND", "How pauses vary: poisson, bursty or constant. Default poisson."),
    "prompt_tokens": ("LENGTH", "As 96, 50-200, exp:MEAN or lognormal:MEDIAN:SIGMA. Default 96."),
    "output_tokens": ("LENGTH", "In the same forms. Default 48."),
    "questions": ("N", "Send decision requests, each with this many questions about its prompt."),
    "think_time": ("DURATION", "A client's mean pause before each request. Default 0."),
    "requests": ("N", "Synthetic requests to send. Default 200."),
    "time_scale": ("FACTOR", "Multiply arrival times: 10 gives a tenth of the load."),
    "length_scale": ("FACTOR", "Multiply prompts and answers."),
    "seed": ("N", "Seeds what is drawn at random. Default 0."),
}


def with_traffic(*, but: Collection[str] = (), **helps: str) -> Callable[[Command], Command]:
    """Replace a command's `traffic` parameter with the options that say which requests to make.

    `helps` are for the options whose meaning or default is the command's own.
    """
    annotations = {
        name: Annotated[Values, option(metavar, helps.get(name, help))]
        for name, (metavar, help) in _TRAFFIC.items()
        if name not in but
    }
    options = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in (annotations | _SOURCES).items()
    ]

    def gather(typed: dict[str, Any]) -> TrafficOptions:
        return TrafficOptions(**{name: typed.pop(name) for name in _SOURCES}, typed=typed)

    return lambda command: grouped(command, "traffic", options, gather)
