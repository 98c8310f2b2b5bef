"""Prometheus's text format.

prometheus_client is not used for this: it renames every counter to end in `_total`, which TGI's do
not, and it takes many times as long, which counts when a router scrapes twenty times a second.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Literal, NamedTuple

from paceline.telemetry.stats import Histogram

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Series(NamedTuple):
    """A name and its value, or with a `label`, its values by that label."""

    kind: Literal["gauge", "counter", "histogram"]
    name: str
    value: float | Histogram | Mapping[str, float | Histogram]
    meaning: str
    label: str = ""

    def text(self, shared_labels: str = "") -> str:
        return self.heading() + self.samples(shared_labels)

    def heading(self) -> str:
        return f"# HELP {self.name} {self.meaning}\n# TYPE {self.name} {self.kind}\n"

    def samples(self, shared_labels: str) -> str:
        lines = []
        values = self.value if isinstance(self.value, Mapping) else {"": self.value}
        for key, value in values.items():
            own = labels_text(**{self.label: key}) if self.label else ""
            lines.append(_samples(self.name, ",".join(filter(None, (shared_labels, own))), value))
        return "".join(lines)


def labels_text(**labels: object) -> str:
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
    return ",".join(f'{name}="{str(value).translate(escapes)}"' for name, value in labels.items())


def _samples(name: str, labels: str, value: float | Histogram) -> str:
    braces = f"{{{labels}}}" if labels else ""
    if not isinstance(value, Histogram):
        return f"{name}{braces} {value}\n"
    totals = list(accumulate(value.counts))
    bucket = f"{name}_bucket{{{labels}," if labels else f"{name}_bucket{{"
    lines = [f"{bucket}{end}{n}\n" for end, n in zip(_ends(value.bounds), totals, strict=True)]
    return f"{''.join(lines)}{name}_count{braces} {totals[-1]}\n{name}_sum{braces} {value.sum}\n"


@cache
def _ends(bounds: Sequence[float]) -> list[str]:
    return [f'le="{bound}"}} ' for bound in (*map(float, bounds), "+Inf")]
