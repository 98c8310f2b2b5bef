"""Figures as people read them, for diagnoses and reports alike."""


def figure(value: float) -> str:
    """Three significant figures, without exponents."""
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(0, 2 - exponent) if value else 0}f}"


def seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{figure(value * 1000)} ms" if 0 < value < 0.9995 else f"{figure(value)} s"


def target(value: float) -> str:
    """A duration as an option takes it."""
    return f"{value:g}s" if value >= 1 else f"{value * 1000:g}ms"


def percent(share: float | None) -> str:
    """Rounded down, so that 100% means all of them and 90% means at least that."""
    return "-" if share is None else f"{int(share * 1000 + 1e-6) / 10:g}%"


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
