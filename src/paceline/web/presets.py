"""What each slider can be set to, and the worked examples of the manual as places to start."""

from dataclasses import dataclass
from typing import Any, get_args

from paceline.config import PolicyName
from paceline.telemetry.profile import DEFAULT_COST

STOPS: dict[str, tuple[Any, ...]] = {
    "policy": get_args(PolicyName),
    "max_num_seqs": (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128),
    "kv_cache_tokens": (256, 1000, 2000, 4000, 6000, 8000, 12000, 16000, 32000, 64000),
    "prompt_tokens": (1, 50, 100, 300, 500, 700, 900, 1200, 1500, 2000, 3000, 3900, 6000),
    "output_tokens": (1, 2, 5, 10, 30, 50, 100, 200, 400),
    "requests": (1, 2, 3, 5, 8, 12, 20, 30, 60, 100),
    "rate": (0, 0.2, 0.5, 1, 2, 5, 10, 20, 50),  # at 0 all arrive together
}
"""Only these values are simulated, which is what bounds a run's size."""

Script = tuple[tuple[str, float, int], ...]
"""Requests that differ from each other, as (id, arrival, output tokens)."""


@dataclass(frozen=True)
class Preset:
    title: str
    lesson: str
    values: dict[str, Any]
    cost: str = DEFAULT_COST
    script: Script = ()  # stands in for the sliders of the answer's length and the load


def _values(**changes: Any) -> dict[str, Any]:
    server = {"policy": "continuous", "max_num_seqs": 8, "kv_cache_tokens": 8000}
    return server | {"prompt_tokens": 1, "output_tokens": 5, "requests": 12, "rate": 0} | changes


def _ratio(title: str, lesson: str, running: int, waiting: int) -> Preset:
    script = (
        *((f"r{number}", 0.0, 30) for number in range(1, running + 1)),
        *((f"w{number}", 0.02, 2) for number in range(1, waiting + 1)),
    )
    values = _values(policy="waiting-ratio", max_num_seqs=128, output_tokens=30)
    return Preset(f"Admission by ratio: {title}", lesson, values, "step=0.02", script)


PRESETS = {  # by the name of the file in `examples/` that has the same requests
    "seats-700": Preset(
        "Seats or memory",
        "A request runs when it has a seat and its whole prompt fits in the cache. "
        "Make the requests larger, and memory runs out before the seats do.",
        _values(prompt_tokens=700, output_tokens=100),
    ),
    "preemption-900": Preset(
        "Answers outgrow memory",
        "Saved work grows by a token a step. When the cache is full the newest request is "
        "paused, and later redoes its prompt and its answer so far.",
        _values(prompt_tokens=900, output_tokens=400),
    ),
    "continuous": Preset(
        "Continuous batching",
        "Prefill and decode share a step, and a request leaves as soon as it has finished.",
        _values(requests=3),
        "step=1",
        (("A", 0, 4), ("B", 1, 2), ("C", 3, 2)),
    ),
    "static": Preset(
        "Static batches",
        "A batch admits nobody until its longest request ends, and all its members end then. "
        "Try one seat, and then the continuous policy.",
        _values(policy="static", max_num_seqs=3, requests=5),
        "step=1,prefill_step=2",
        (("a", 0, 4), ("b", 1, 3), ("c", 2, 6), ("d", 3, 2), ("e", 9, 3)),
    ),
    "ratio-8-2": _ratio(
        "2 wait, 8 run",
        "Admitting anyone pauses every stream. Two of eight are under the ratio of 0.3, so they "
        "wait for 20 decode steps.",
        running=8,
        waiting=2,
    ),
    "ratio-8-3": _ratio(
        "3 wait, 8 run",
        "Three of eight reach the ratio of 0.3, so the streams pause and they enter at once. "
        "With a cache of 256 tokens they find no room.",
        running=8,
        waiting=3,
    ),
    "ratio-64-1": _ratio(
        "1 waits, 64 run",
        "One newcomer never reaches the ratio, so it enters after 20 decode steps: 0.4 s here.",
        running=64,
        waiting=1,
    ),
    "littles-law": Preset(
        "Little's law",
        "Requests in the system = arrival rate x time in the system: 20 a second for 0.25 s each "
        "make 5. With one seat the server cannot keep up, and its queue grows without limit.",
        _values(requests=60, rate=20),
        "step=0.05",
    ),
}
