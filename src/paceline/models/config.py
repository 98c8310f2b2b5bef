"""The values of a model's config.json, each checked as it is read. An error names the key."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from paceline.errors import PacelineError

_FLOAT32_TINY = float(np.finfo(np.float32).tiny)  # the reciprocal of a smaller one is infinite
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Config:
    """A key that is null reads as one that is absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._given = values
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix = prefix

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def size(self) -> int:
        return len(self._values)

    def replaced(self, **changes: object) -> "Config":
        """A copy in which None removes a key, and a `Config` stands for a section."""
        return Config({**self._given, **changes}, self._prefix)

    def with_defaults(self, defaults: Mapping[str, object]) -> "Config":
        """A key that is null takes no default."""
        return Config({**defaults, **self._given}, self._prefix)

    def section(self, key: str) -> "Config":
        values = self._values.get(key) or {}
        if isinstance(values, Config):
            return values
        if not isinstance(values, dict):
            raise self._must_be("an object", key)
        return Config(values, f"{self._prefix}{key}.")

    def is_empty(self) -> bool:
        return not self._values

    def positive(self, key: str, default: float | None = None) -> float:
        value = self._values.get(key, default)
        if value is None:
            raise self.error(key, "is missing")
        if not _is_positive(value):
            raise self._must_be("a positive number", key)
        return float(value)

    def count(self, key: str, default: int | None = None, most: int | None = None) -> int:
        value = self.positive(key, default)
        if not value.is_integer():
            raise self._must_be("a whole number", key)
        if most is not None and value > most:
            raise self._must_be(f"at most {most}", key)
        return int(value)

    def count_or_zero(self, key: str, most: int | None = None) -> int:
        return 0 if self._values.get(key, 0) == 0 else self.count(key, most=most)

    def positive_or_zero(self, key: str) -> float:
        return 0.0 if self._values.get(key, 0) == 0 else self.positive(key)

    def flag(self, key: str, default: bool = False) -> bool:
        if self._values.get(key, default) not in (True, False):
            raise self._must_be("true or false", key)
        return bool(self._values.get(key, default))

    def one_of(self, key: str, supported: tuple[Any, ...], default: object = None) -> Any:
        return self._supported(key, self._values.get(key, default), supported)

    def refuse_other_than(self, supported: Mapping[str, tuple[object, ...]]) -> None:
        """Each of these keys must be absent, or have one of its values."""
        for key, values in supported.items():
            if key in self:
                self.one_of(key, values)

    def refuse_keys_other_than(self, known: Collection[str]) -> None:
        for key in self._values:
            if key not in known:
                raise self.error(_show(key).strip('"'), "is not supported")

    def positives(self, key: str, count: int) -> list[float]:
        values = self._values.get(key)
        if (
            not isinstance(values, list)
            or len(values) != count
            or not all(map(_is_positive, values))
        ):
            raise self._must_be(f"a list of {count} positive numbers", key)
        return values

    def for_layer(self, key: str, index: int, supported: tuple[Any, ...]) -> Any:
        """A layer's entry in a list that has one for each."""
        values = self._values.get(key)
        if not isinstance(values, list) or index >= len(values):
            raise self._must_be("a list with an entry for each layer", key)
        return self._supported(f"{key}[{index}]", values[index], supported)

    def section_for_layer(self, index: int) -> "Config":
        """In an object whose keys are layers' indices, which may have zeros in front."""
        keys = (key for key in self._values if key.lstrip("0") == str(index).lstrip("0"))
        return self.section(next(keys, str(index)))

    def indices(self, key: str) -> list[int]:
        values = self._values.get(key, [])
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self._must_be("a list of whole numbers", key)
        return values

    def texts(self, key: str) -> dict[str, str]:
        values = self.section(key)._values
        if not all(isinstance(value, str) for value in values.values()):
            raise self._must_be("an object of strings", key)
        return values

    def architecture(self) -> str:
        """The class of transformers that saved the model, or nothing."""
        names = self._values.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""

    def error(self, key: str, problem: str) -> PacelineError:
        return PacelineError(f"{self._prefix}{key} {problem}")

    def _supported(self, key: str, value: object, supported: tuple[object, ...]) -> object:
        if value not in supported:
            *others, last = map(_show, supported)
            listed = f"{', '.join(others)} or {last}" if others else last
            raise self.error(key, f"is {_show(value)}, and only {listed} is supported")
        return value

    def _must_be(self, kind: str, key: str) -> PacelineError:
        return self.error(key, f"must be {kind}, not {_show(self._values.get(key))}")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and _FLOAT32_TINY <= value <= _FLOAT32_MAX


def _show(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."
