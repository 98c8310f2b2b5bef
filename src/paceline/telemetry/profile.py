"""A profile: the step cost that `paceline calibrate` measured, and what it was measured on.

The file is public. A field may be added, with a default, but never renamed or given a new meaning.
"""

import json
import logging
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from paceline import textfiles
from paceline.config import SCHEDULING_OPTIONS
from paceline.constraints import CountOrZero, Duration, Probability, Share, checked
from paceline.disk import replacing
from paceline.errors import PacelineError
from paceline.machine import cache_dir
from paceline.records import FULL_ATTENTION, CacheLayout
from paceline.scheduling import StepCost
from paceline.settings import OPTIONS
from paceline.telemetry.drafting import Drafting
from paceline.telemetry.run import Run

VERSION = 1

LIMITS = ("kv_cache_tokens", "max_model_len")
"""The settings that a profile may set for a simulation, as the server would have chosen them."""

DEFAULT_COST = "step=0.005,prompt_token=0.001,decode_token=0.001,context_token=0.0000008"

_MOST_LAYOUT_BLOCKS = 10_000

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Profile:
    cost: StepCost
    limits: dict[str, Any] = field(default_factory=dict)  # settings for any that are not given
    measured_on: dict[str, Any] = field(default_factory=dict)  # model, threads and so on
    held_out_error: dict[str, float] = field(default_factory=dict)
    origin: str = field(default="", compare=False)  # where it came from, in words
    request_seconds: float = 0.0  # that a request spends outside the engine: HTTP and tokenising
    speed_spread: float = 0.0  # the standard deviation of the machine's speed, second by second
    cache_layout: CacheLayout = FULL_ATTENTION
    drafting: Drafting | None = None  # it depends on the texts, so only a live server's run has it

    def without(self, setting: str) -> "Profile":
        return replace(self, limits={k: v for k, v in self.limits.items() if k != setting})

    def save(self, path: Path) -> None:
        document = {
            "version": VERSION,
            "measured_on": self.measured_on,
            "cost": self.cost.terms() | self.cost.as_given(),
            "request_seconds": self.request_seconds,
            "speed_spread": self.speed_spread,
            "limits": self.limits,
            "cache_layout": asdict(self.cache_layout),
            "held_out_error": self.held_out_error,
        }
        with replacing(path) as file:
            file.write(json.dumps(document, indent=2).encode() + b"\n")

    @classmethod
    def load(cls, path: Path) -> "Profile":
        return cls._of_document(textfiles.read_document(path), path)

    @classmethod
    def _of_document(cls, document: object, path: Path) -> "Profile":
        if not isinstance(document, dict) or not {"version", "cost"} <= document.keys():
            raise PacelineError(f"{path} is not a profile; `paceline calibrate -o` writes one")
        try:
            _check_version(document["version"])
            limits, measured_on = _section(document, "limits"), _section(document, "measured_on")
            model = f" ({measured_on['model']})" if "model" in measured_on else ""
            return cls(
                StepCost.from_terms(_section(document, "cost")),
                {
                    name: OPTIONS[name].parse(limits[name], name)
                    for name in LIMITS
                    if limits.get(name) is not None
                },
                measured_on,
                _section(document, "held_out_error"),
                f"the profile {path}{model}",
                checked("request_seconds", Duration, document.get("request_seconds", 0)),
                checked("speed_spread", Share, document.get("speed_spread", 0)),
                cache_layout(document),
            )
        except PacelineError as error:
            raise PacelineError(f"{path}: {error}") from None


def choose_cost(given: str | os.PathLike[str] | StepCost | None) -> Profile:
    """What `--cost` means: terms, or a profile's path. Without it, the profile that was last saved
    on this machine, and without one of those, a stated default."""
    if isinstance(given, StepCost):
        return Profile(given, origin="as given")
    if isinstance(given, str) and (not given.strip() or "=" in given) and not os.path.isfile(given):
        return Profile(StepCost.parse(given), origin="as given")
    if given is not None:
        if not os.path.exists(path := os.path.expanduser(given)):
            raise PacelineError(
                f"--cost takes a profile from `paceline calibrate`, or terms such as "
                f"step=0.005,prompt_token=0.001; there is no file {os.fspath(given)!r}"
            )
        return Profile.load(Path(path))
    saved = sorted(saved_path("").parent.glob("*.json"), key=os.path.getmtime, reverse=True)
    return next(filter(None, map(read_saved, saved)), None) or Profile(
        StepCost.parse(DEFAULT_COST),
        origin="a default, like a small model on two cores; `paceline calibrate` measures yours",
    )


def profile_of_run(run: Run, origin: str) -> Profile:
    """The step cost that a live server had measured, with all of its settings."""
    measurement = run.measurement or {}
    settings = {
        name: OPTIONS[name].parse(value, name)
        for name, value in run.settings.items()
        if name in SCHEDULING_OPTIONS and value is not None
    }
    model = {"model": measurement["model"]} if "model" in measurement else {}
    cost, layout = StepCost.from_terms(_section(measurement, "cost")), cache_layout(measurement)
    return Profile(
        cost, settings, model, {}, origin, cache_layout=layout, drafting=_drafting(measurement)
    )


def saved_path(key: str) -> Path:
    """Where this machine keeps the profile for one model and way of running it."""
    return cache_dir() / "profiles" / f"{key}.json"


def read_saved(path: Path) -> Profile | None:
    """Nobody asked for this file by name, so a damaged one is passed over with a warning."""
    if not os.path.isfile(path):
        return None
    try:
        # Paceline wrote it, so every launch is spared the cost of finding its encoding.
        return Profile._of_document(json.loads(path.read_bytes()), path)
    except (PacelineError, OSError, ValueError, RecursionError) as error:
        _log.warning("ignoring the saved profile %s: %s", path, error)
        return None


def _check_version(version: object) -> None:
    if not isinstance(version, int | float) or isinstance(version, bool) or not version >= 1:
        raise PacelineError(f"{version!r:.40} is not a version of the profile format")
    if version > VERSION:
        raise PacelineError(
            f"this is a profile of version {version}, and this Paceline reads up to version "
            f"{VERSION}; upgrade Paceline, or calibrate again"
        )


def cache_layout(document: dict[str, Any]) -> CacheLayout:
    given = asdict(FULL_ATTENTION) | _section(document, "cache_layout")
    window_tokens, window_blocks, state_blocks = (
        checked(f"cache_layout.{name}", CountOrZero, given[name])
        for name in ("window_tokens", "window_blocks", "state_blocks")
    )
    layout = CacheLayout(bool(given["full_attention"]), window_tokens, window_blocks, state_blocks)
    if bool(window_tokens) != bool(window_blocks):
        raise PacelineError("cache_layout describes no model; calibrate again")
    if max(window_blocks, state_blocks) > _MOST_LAYOUT_BLOCKS:
        raise PacelineError(f"cache_layout may give at most {_MOST_LAYOUT_BLOCKS:,} blocks")
    return layout


def _drafting(measurement: dict[str, Any]) -> Drafting | None:
    if not (given := _section(measurement, "drafting")):
        return None
    return Drafting(
        checked("drafting.acceptance", Probability, given.get("acceptance")),
        checked("drafting.coverage", Probability, given.get("coverage")),
        checked("drafting.token_seconds", Duration, given.get("token_seconds")),
    )


def _section(document: dict[str, Any], name: str) -> dict[str, Any]:
    section = document.get(name) or {}
    if not isinstance(section, dict):
        raise PacelineError(f"{name} must be an object, not {section!r:.40}")
    return section
