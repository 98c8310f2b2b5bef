"""The budget that a search holds a server to, and how its result is sized."""

from collections.abc import Callable

from paceline.capacity.analysis.knee import sized
from paceline.constraints import Duration, Factor, Percentile, PositiveDuration, Share, checked
from paceline.telemetry.run import Budget, Run

_DEFAULT_THINK_TIME = "30s"


def budget_of(percentile: str, **limits: str | float | None) -> Budget:
    seconds = {
        name: checked(f"--{name}", PositiveDuration | None, value) for name, value in limits.items()
    }
    return Budget(**seconds, percentile=checked("--percentile", Percentile, percentile))


def sizer(
    headroom: str, think_time: str | None, peak_rate: str | None = None
) -> Callable[[Run], Run]:
    """Checks the options now, so that a typing mistake does not cost a whole search."""
    spare = checked("--headroom", Share, headroom)
    thinking = checked("--think-time", Duration, think_time or _DEFAULT_THINK_TIME)
    peak = checked("--peak-rate", Factor | None, peak_rate)
    return lambda run: sized(run, spare, thinking, peak)
