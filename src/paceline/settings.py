"""Every option, once. The command line, the environment and Python all read this one table."""

# ruff: noqa: RUF009  # `_option` returns a dataclass field, never a shared default

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, get_args

from paceline.config import (
    DEFAULT_QUEUE_LIMIT,
    SCHEDULING_OPTIONS,
    PolicyName,
    Preset,
    Quantization,
    SchedulerConfig,
    defaults,
)
from paceline.errors import PacelineError
from paceline.records import BLOCK_TOKENS

DeviceName = Literal["auto", "cpu", "cuda"]

Parser = Callable[[Any], Any]
"""Turns text or a Python value into a checked value, or raises ValueError with what it expected."""


def whole_number(least: int, most: int = 2**31 - 1) -> Parser:
    """A parser of integers from `least` to `most`."""

    def parse(value: object) -> int:
        text = str(value).strip()
        if not re.fullmatch(r"[+-]?[0-9]+(_[0-9]+)*", text) or int(text) < least:
            raise ValueError(f"must be a whole number of at least {least}")
        if int(text) > most:
            raise ValueError(f"must be at most {most}")
        return int(text)

    return parse


def _float_or_nan(value: object) -> float:
    try:
        return float(str(value))
    except ValueError:
        return math.nan


def _ratio(value: object) -> float:
    number = _float_or_nan(value)
    if not 0 <= number < math.inf:
        raise ValueError("must be a number of at least 0")
    return number


def positive_number(value: object) -> float:
    """A rate or a factor, within bounds that keep its products with times and lengths sane."""
    number = _float_or_nan(value)
    if not 1e-6 <= number <= 1e6:
        raise ValueError("must be a number from 0.000001 to 1000000")
    return number


def share(value: object) -> float:
    """A part of a whole, from a fraction such as 0.15 or from text such as `15%`."""
    text = str(value).strip()
    number = _float_or_nan(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 <= number < 1:
        raise ValueError("must be at least 0 and under 1, as in 0.15 or 15%")
    return number


def duration(value: object) -> float:
    """Seconds, from a number of seconds or from text such as `1s`, `100ms` or `5min`."""
    text = str(value).strip().lower()
    unit = next((unit for unit in ("ms", "s", "min") if text.endswith(unit)), "")
    number = _float_or_nan(text.removesuffix(unit))
    if not 0 <= number < math.inf:
        raise ValueError("must be a duration such as 1s or 100ms")
    # Nobody types `--gap 100` for 100 seconds, and nobody types `--ttft 2` for 2 milliseconds.
    if isinstance(value, str) and not unit and number >= 10:
        raise ValueError(f"needs a unit, as in {text}ms or {text}s")
    return number / 1000 if unit == "ms" else number * 60 if unit == "min" else number


def _target(value: object) -> float:
    seconds = duration(value)
    if seconds == 0:
        raise ValueError("must be longer than zero")
    return seconds


def one_of(choices: tuple[str, ...]) -> Parser:
    """A parser of a word from `choices`, in any letter case."""

    def parse(value: object) -> str:
        choice = value.strip().lower().replace("_", "-") if isinstance(value, str) else None
        if choice is None or choice not in choices:
            raise ValueError(f"must be {', '.join(choices[:-1])} or {choices[-1]}")
        return choice

    return parse


def _device(value: object) -> str:
    if str(value).strip().lower().startswith("cuda:"):
        raise ValueError("must be auto, cpu or cuda; CUDA_VISIBLE_DEVICES chooses among GPUs")
    return str(one_of(get_args(DeviceName))(value))


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text that is not empty")
    return value.strip()


def _folder(value: object) -> str:
    return _text(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _origins(value: object) -> tuple[str, ...]:
    """As a browser writes them, from a list or from text with commas."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    origins = [part.strip().lower().removesuffix("/") for part in text.split(",")]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", one) for one in origins):
        raise ValueError("must be * or origins with no path, such as http://localhost:3000")
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", one) for one in origins)


def _ray_address(value: object) -> str:
    found = re.fullmatch(r"auto|(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", _text(value))
    if not found or int(found[1] or 0) > 65535:
        raise ValueError("must be auto, or the head node's HOST:PORT, such as 10.0.0.5:6379")
    return found[0]


def _switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("must be true or false")
    return text in ("1", "true", "yes", "on")


def checked(name: str, parse: Parser, value: object) -> Any:
    """Parse `value`, or raise an error that calls it `name`."""
    try:
        return parse(value)
    except ValueError as expected:
        raise PacelineError(f"{name} {expected}; got {value!r}") from None


@dataclass(frozen=True, slots=True)
class Option:
    """How one field of `Settings` is spelled, explained and checked."""

    name: str
    parse: Parser
    metavar: str | None  # None for a switch, which is on unless its flag is given
    help: str
    aliases: tuple[str, ...]

    @property
    def flag(self) -> str:
        return ("--" if self.metavar else "--no-") + self.name.replace("_", "-")

    @property
    def repeatable(self) -> bool:
        return (self.metavar or "").endswith("...")

    @property
    def variable(self) -> str:
        return "PACELINE_" + self.flag.removeprefix("--").replace("-", "_").upper()


def _option(
    parse: Parser, metavar: str | None, help: str, *aliases: str, default: Any = None, **how: Any
) -> Any:
    return field(default=default, metadata={"option": (parse, metavar, help, aliases)}, **how)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a server, an `LLM` or a simulation runs with. None means "not given".

    A value may also be the text that its option takes, such as `ttft="500ms"`.
    """

    host: str = _option(
        _text, "ADDRESS", "Address to listen on. Default 127.0.0.1.", "--hostname",
        default="127.0.0.1",
    )  # fmt: skip
    port: int = _option(
        whole_number(0, 65535), "PORT", "Port to listen on. Default 8000.", default=8000
    )
    api_key: str | None = _option(
        _text, "KEY", "Bearer key for every route but /health, /metrics and the page.", repr=False
    )
    cors_allow_origin: tuple[str, ...] | None = _option(
        _origins, "ORIGIN...", "Let web pages from this origin call the server. Default: none."
    )
    log_format: Literal["text", "json"] = _option(
        one_of(("text", "json")), "text|json", "How log lines look. Default text.", default="text"
    )
    request_log: bool = _option(_switch, None, "Log no line for each request.", default=True)
    data_dir: str | None = _option(
        _folder,
        "FOLDER",
        "Where /v1/files and /v1/batches keep their files and jobs; made on first use. "
        "Default ~/.local/share/paceline.",
    )
    served_model_name: str | None = _option(
        _text, "NAME", "The one model name to answer to. Default: any name is served.", "--name"
    )
    device: DeviceName = _option(
        _device, "auto|cpu|cuda", "Where the model runs. Default auto: a GPU if one can be used.",
        default="auto",
    )  # fmt: skip
    threads: int | None = _option(
        whole_number(1, 1024), "N", "Compute threads. Default: the CPUs granted to this process."
    )
    quantization: Quantization | None = _option(
        one_of(get_args(Quantization)),
        "int8|none",
        "How weights are stored; none computes in float32. Default int8. "
        "A GPU takes only none, and computes in bfloat16.",
    )
    max_num_seqs: int | None = _option(
        whole_number(1),
        "N",
        "Seats: sequences that run at once. Default 64; 256 on a GPU.",
        "--max-batch-size",
    )
    kv_cache_tokens: int | None = _option(
        whole_number(BLOCK_TOKENS),
        "N",
        "Room for saved work, in tokens. Default: at most a quarter of the memory granted; "
        "most of a GPU's free memory; unbounded in simulation.",
        "--max-batch-total-tokens",
    )
    max_num_batched_tokens: int | None = _option(
        whole_number(1),
        "N",
        "Step budget: tokens computed in one step. Default 384; 3072 on a GPU.",
        "--batch-tokens",
        "--max-batch-prefill-tokens",
    )
    max_model_len: int | None = _option(
        whole_number(2),
        "N",
        "Longest prompt plus answer, in tokens; never more than the cache holds. "
        "Default: the model's context; unbounded in simulation.",
        "--max-total-tokens",
        "--ctx",
    )
    max_concurrent_requests: int | None = _option(
        whole_number(1),
        "N",
        "Requests running plus queued; the next gets 429. Default 512; unbounded in simulation.",
    )
    policy: PolicyName | None = _option(
        one_of(get_args(PolicyName)),
        "POLICY",
        "How batches are formed: deadline, continuous, waiting-ratio or static. Default deadline.",
    )
    ttft: float | None = _option(
        _target, "DURATION", "Target for the first token, such as 1s or 500ms. Default 1s."
    )
    gap: float | None = _option(
        _target, "DURATION", "Target for the time between tokens. Default 100ms."
    )
    waiting_served_ratio: float | None = _option(
        _ratio,
        "RATIO",
        "Pause streams to admit once waiting >= RATIO x running. Selects waiting-ratio. "
        "Default 0.3.",
    )
    max_waiting_tokens: int | None = _option(
        whole_number(0),
        "N",
        "Admit after this many decode steps whatever the ratio. Selects waiting-ratio. Default 20.",
    )
    preset: Preset | None = _option(
        one_of(get_args(Preset)),
        "chat|offline",
        "Defaults for people who are waiting, or for the least total time.",
    )
    prefix_cache: bool = _option(
        _switch, None, "Compute every prompt afresh, even if its start was seen.", default=True
    )
    replicas: int | None = _option(
        whole_number(1, 1024),
        "N",
        "Copies of the model, each a process on Ray with its share of the cores, or a GPU. "
        "The other settings are for each. Default: one process, without Ray.",
    )
    ray_address: str | None = _option(
        _ray_address,
        "HOST:PORT|auto",
        "The Ray cluster to run the replicas on. Default: a Ray of their own, on this machine.",
    )

    def __post_init__(self) -> None:
        for member in fields(self):
            option, value = OPTIONS[member.name], getattr(self, member.name)
            value = member.default if value is None else checked(option.flag, option.parse, value)
            object.__setattr__(self, member.name, value)

    @classmethod
    def from_env(cls, **given: Any) -> Self:
        """The `given` values, and PACELINE_* variables for those that are absent or None."""
        for name in given.keys() - OPTIONS.keys():
            close = difflib.get_close_matches(name, OPTIONS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(OPTIONS)}"
            raise PacelineError(f"there is no setting called {name}; {hint}")
        for name, option in OPTIONS.items():
            text = os.environ.get(option.variable, "")
            if text and given.get(name) is None:
                value = checked(option.variable, option.parse, text)
                given[name] = value if option.metavar else not value
        return cls(**given)

    @property
    def uses_ray(self) -> bool:
        return bool(self.replicas or self.ray_address)

    @property
    def tunes_ratio(self) -> bool:
        """Whether an option of `waiting-ratio` is given, which selects that policy."""
        return (self.waiting_served_ratio, self.max_waiting_tokens) != (None, None)

    def for_server(self) -> Self:
        """Only a server bounds its queue unasked. Python and jobs pace themselves."""
        limit = self.max_concurrent_requests or DEFAULT_QUEUE_LIMIT
        return replace(self, max_concurrent_requests=limit)

    def resolved(self) -> SchedulerConfig:
        """Fill in every default that needs neither a model nor a machine."""
        policy = self.policy or ("waiting-ratio" if self.tunes_ratio else "deadline")
        given = {name: it for name in SCHEDULING_OPTIONS if (it := getattr(self, name)) is not None}
        return SchedulerConfig(**defaults(policy, self.preset, self.device == "cuda") | given)


OPTIONS: Mapping[str, Option] = {
    member.name: Option(member.name, *member.metadata["option"]) for member in fields(Settings)
}
