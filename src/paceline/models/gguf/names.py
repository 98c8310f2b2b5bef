"""What the names of GGUF files say: which are the parts of one model, and in what quantization."""

import re
from collections.abc import Collection, Iterable

from paceline.errors import PacelineError

MAX_PARTS = 256

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]{1,3})*|B?FP?(16|32)|[A-Z]{2}FP4(_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
# Files that are published beside a model: its vision tower, a drafting head, calibration data.
_COMPANION = re.compile(r"(^|[-_./])mmproj|(^|/)mtp-|(^|[/.])imatrix[^-/]*$", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """All files of the model to which this one belongs."""
    if not (part := _PART.search(name)):
        return [name]
    if not 0 < (count := int(part[2])) <= MAX_PARTS:
        raise PacelineError(f"{name} is one of {count:,} parts, and the limit is {MAX_PARTS}")
    return [_PART.sub(f"-{number:05}-of-{count:05}", name) for number in range(1, count + 1)]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each model. One that is offered both whole and split counts as whole."""
    by_whole_name: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if name.lower().endswith(".gguf") and not _COMPANION.search(name):
            by_whole_name.setdefault(_PART.sub("", name), name)
    return sorted(by_whole_name.values())


def matching(tag: str, names: Iterable[str]) -> list[str]:
    """The models that a quantization, or a file's name, stands for."""
    return [
        name
        for name in models_among(names)
        if tag.lower() in (_quantization(name).lower(), name.lower())
    ]


def tags(models: Collection[str]) -> list[str]:
    """For each model, the shortest tag that chooses it."""
    short = [_quantization(name) for name in models]
    return [tag if short.count(tag) == 1 else name for tag, name in zip(short, models, strict=True)]


def _quantization(name: str) -> str:
    found = [match[0] for match in _QUANTIZATION.finditer(name)]
    return found[-1].upper() if found else name
