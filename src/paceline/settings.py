"""Every option, once. The command line, the environment and Python all read this one table.

`paceline --help` reads it too, and importing pydantic would nearly double that command's time. So
the fields' types are imported only when the first value is checked.
"""

# ruff: noqa: RUF009  # `_option` returns a dataclass field, never a shared default

from __future__ import annotations

import difflib
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self, get_type_hints

from paceline.config import DEFAULT_QUEUE_LIMIT, SCHEDULING_OPTIONS, SchedulerConfig, defaults
from paceline.errors import PacelineError

if TYPE_CHECKING:
    from paceline import constraints
    from paceline import setting_types as types

MODEL_VARIABLE = "PACELINE_MODEL"
CONFIG_VARIABLE = "PACELINE_CONFIG"
_OTHER_VARIABLES = ("PACELINE_CACHE_DIR", "PACELINE_INSTRUCTION_SET", "PACELINE_OLD_API_KEY")

_log = logging.getLogger(__name__)


@cache
def _field_types() -> dict[str, Any]:
    from paceline import constraints
    from paceline import setting_types as types

    modules = {"constraints": constraints, "types": types}
    return get_type_hints(Settings, localns=modules, include_extras=True)


@dataclass(frozen=True, slots=True)
class Option:
    """How one field of `Settings` is spelled, explained and checked."""

    name: str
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

    def parse(self, value: object, called: str | None = None) -> Any:
        """The checked value, or an error that names the flag, or what the value was `called`."""
        from paceline.constraints import checked

        return checked(called or self.flag, _field_types()[self.name], value)


def _option(metavar: str | None, help: str, *aliases: str, default: Any = None, **how: Any) -> Any:
    return field(default=default, metadata={"option": (metavar, help, aliases)}, **how)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a server, an `LLM` or a simulation runs with. None means "not given".

    A value may also be the text that its option takes, such as `ttft="500ms"`.
    """

    host: types.Text = _option(
        "ADDRESS", "Address to listen on. Default 127.0.0.1.", "--hostname", default="127.0.0.1"
    )
    port: types.Port = _option("PORT", "Port to listen on. Default 8000.", default=8000)
    api_key: types.Text | None = _option(
        "KEY", "Bearer key for every route but /health, /metrics and the page.", repr=False
    )
    cors_allow_origin: types.Origins | None = _option(
        "ORIGIN...", "Let web pages from this origin call the server. Default: none."
    )
    log_format: types.LogFormat = _option(
        "text|json", "How log lines look. Default text.", default="text"
    )
    request_log: types.Switch = _option(None, "Log no line for each request.", default=True)
    data_dir: types.Folder | None = _option(
        "FOLDER",
        "Where /v1/files and /v1/batches keep their files and jobs; made on first use. "
        "Default ~/.local/share/paceline.",
    )
    served_model_name: types.Text | None = _option(
        "NAME", "The one model name to answer to. Default: any name is served.", "--name"
    )
    device: types.Device = _option(
        "auto|cpu|cuda",
        "Where the model runs. Default auto: a GPU if one can be used.",
        default="auto",
    )
    threads: types.Workers | None = _option(
        "N", "Compute threads. Default: the CPUs granted to this process."
    )
    max_memory: types.Size | None = _option(
        "SIZE",
        "The memory to size models and caches for, such as 4GiB. Models that do not fit together "
        "are swapped. Default: the memory granted to this process.",
    )
    quantization: types.Quantization | None = _option(
        "int8|int4|none",
        "How weights are stored. Default int8; int4 is smaller, faster and less exact; none "
        "computes in float32. A GPU takes only none, and computes in bfloat16.",
    )
    max_num_seqs: constraints.Count | None = _option(
        "N", "Seats: sequences that run at once. Default 64; 256 on a GPU.", "--max-batch-size"
    )
    kv_cache_tokens: types.CacheTokens | None = _option(
        "N",
        "Size of the KV cache, in tokens. Default: at most a quarter of the memory granted; "
        "most of a GPU's free memory; unbounded in simulation.",
        "--max-batch-total-tokens",
    )
    max_num_batched_tokens: constraints.Count | None = _option(
        "N",
        "Step budget: tokens computed in one step. Default 384; 1024 to embed or rerank; "
        "3072 on a GPU.",
        "--batch-tokens",
        "--max-batch-prefill-tokens",
    )
    max_model_len: types.ContextTokens | None = _option(
        "N",
        "Longest prompt plus answer, in tokens; never more than the cache holds. "
        "Default: the model's context; unbounded in simulation.",
        "--max-total-tokens",
        "--ctx",
    )
    max_concurrent_requests: constraints.Count | None = _option(
        "N",
        "Requests running plus queued; the next gets 429. Default 512; unbounded in simulation.",
    )
    policy: types.Policy | None = _option(
        "POLICY",
        "How batches are formed: deadline, continuous, waiting-ratio or static. Default deadline.",
    )
    ttft: constraints.PositiveDuration | None = _option(
        "DURATION", "Target for the first token, such as 1s or 500ms. Default 1s."
    )
    gap: constraints.PositiveDuration | None = _option(
        "DURATION", "Target for the time between tokens. Default 100ms, or more under load."
    )
    waiting_served_ratio: types.Ratio | None = _option(
        "RATIO",
        "Pause streams to admit once waiting >= RATIO x running. Selects waiting-ratio. "
        "Default 0.3.",
    )
    max_waiting_tokens: constraints.CountOrZero | None = _option(
        "N",
        "Admit after this many decode steps whatever the ratio. Selects waiting-ratio. Default 20.",
    )
    preset: types.Preset | None = _option(
        "chat|offline", "Defaults for people who are waiting, or for the least total time."
    )
    prefix_cache: types.Switch = _option(
        None, "Compute every prompt afresh, even if its start was seen.", default=True
    )
    speculation: types.Switch = _option(
        None, "Verify no drafts. Answers are the same either way.", default=True
    )
    draft_model: types.Text | None = _option(
        "MODEL",
        "A small model with the same vocabulary, to draft tokens for the large one. "
        "Default: drafts come only from a request's own text and grammar.",
    )
    replicas: types.Workers | None = _option(
        "N",
        "Copies of the model, each a process on Ray with its share of the cores, or a GPU. "
        "The other settings are for each. Default: one process, without Ray.",
    )
    ray_address: types.RayAddress | None = _option(
        "HOST:PORT|auto",
        "The Ray cluster to run the replicas on. Default: a Ray of their own, on this machine.",
    )

    def __post_init__(self) -> None:
        for member in fields(self):
            value = getattr(self, member.name)
            if value is None:
                value = member.default
            elif value is not member.default:
                value = OPTIONS[member.name].parse(value)
            object.__setattr__(self, member.name, value)

    @classmethod
    def from_env(cls, **given: Any) -> Self:
        """The `given` values, and PACELINE_* variables for those that are absent or None.

        A blank variable counts as unset, but see `for_server`.
        """
        return cls(**cls.given_or_from_env(given))

    @staticmethod
    def given_or_from_env(given: Mapping[str, Any]) -> dict[str, Any]:
        """Only the options that either has a value for."""
        for name in given.keys() - OPTIONS.keys():
            close = difflib.get_close_matches(name, OPTIONS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(OPTIONS)}"
            raise PacelineError(f"there is no setting called {name}; {hint}")
        values = {name: value for name, value in given.items() if value is not None}
        for name, option in OPTIONS.items():
            text = os.environ.get(option.variable, "")
            if text.strip() and name not in values:
                value = option.parse(text, option.variable)
                values[name] = value if option.metavar else not value
        return values

    @property
    def uses_ray(self) -> bool:
        return bool(self.replicas or self.ray_address)

    @property
    def tunes_ratio(self) -> bool:
        """Whether an option of `waiting-ratio` is given, which selects that policy."""
        return (self.waiting_served_ratio, self.max_waiting_tokens) != (None, None)

    def for_server(self) -> Self:
        """Only a server bounds its queue by default, and only a server needs its key.

        A blank key is what a missing secret looks like in a container, so it must not mean "open".
        """
        variable = OPTIONS["api_key"].variable
        if self.api_key is None and variable in os.environ:
            raise PacelineError(
                f"{variable} is set but empty; set it to the key, or unset it to serve with no key"
            )
        limit = self.max_concurrent_requests or DEFAULT_QUEUE_LIMIT
        return replace(self, max_concurrent_requests=limit)

    def resolved(self) -> SchedulerConfig:
        """Fill in every default that needs neither a model nor a machine."""
        policy = self.policy or ("waiting-ratio" if self.tunes_ratio else "deadline")
        given = {name: it for name in SCHEDULING_OPTIONS if (it := getattr(self, name)) is not None}
        return SchedulerConfig(**defaults(policy, self.preset, self.device == "cuda") | given)


class ServedModel(NamedTuple):
    """One of a server's models. The options in `SERVER_OPTIONS` are the same for all of them."""

    model: str  # an id, a folder or a file
    settings: Settings

    @property
    def name(self) -> str:
        return self.settings.served_model_name or self.model


SERVER_OPTIONS = frozenset(
    {
        *("host", "port", "api_key", "cors_allow_origin", "log_format", "request_log", "data_dir"),
        *("device", "threads", "max_memory", "replicas", "ray_address"),
    }
)

OPTIONS: Mapping[str, Option] = {
    member.name: Option(member.name, *member.metadata["option"]) for member in fields(Settings)
}


def warn_of_unknown_variables() -> None:
    """A misspelt variable would otherwise do nothing in silence. Its value may be a secret."""
    variables = (option.variable for option in OPTIONS.values())
    known = [*variables, MODEL_VARIABLE, CONFIG_VARIABLE, *_OTHER_VARIABLES]
    endings = [name.removeprefix("PACELINE_") for name in known]
    for name in sorted(os.environ):
        if name.upper().startswith("PACELINE_") and name not in known:
            close = difflib.get_close_matches(name.upper().removeprefix("PACELINE_"), endings, n=1)
            hint = f"; did you mean PACELINE_{close[0]}?" if close else "."
            _log.warning("%s is set, but Paceline has no such variable%s", name, hint)
