"""Turns a JSON Schema as clients write it into one that llguidance can enforce.

`tidied` is quick, and every schema goes through it. `mended` asks llguidance about each part, so
it runs on the compiler's threads, and only for a schema that has failed to compile.
"""

import copy
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
Probe = Callable[[Schema], str | None]  # why llguidance refuses a schema, if it does

# Where a schema holds others: by name, or else one or a list of them.
_NAMED = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_COMBINED = frozenset({"allOf", "anyOf", "oneOf"})
_UNNAMED = _COMBINED | {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}

_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "example", "$comment", "$schema", "$vocabulary"}
)
# JSON Schema makes any other format an annotation.
_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
)
# Keywords that llguidance refuses, beside the values with which they rule nothing out.
_IDLE_VALUES: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "minProperties": (0,),
    "required": (True, False),  # draft 3 wrote this on the property itself
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
}
_NEEDS_ONE_OF = {
    "if": {"then", "else"},
    "then": {"if"},
    "else": {"if"},
    "minContains": {"contains"},
    "maxContains": {"contains"},
}
_UPPER_SIZES = frozenset({"maxLength", "maxItems", "maxProperties"})
_SIZES = _UPPER_SIZES | {"minLength", "minItems", "minProperties"}
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_ENDLESS_SIZE = 2**31 - 1
_ENDLESS_BOUND = 1e308  # the range of a double
_WIDEST_BOUND = 2**63 - 1024  # llguidance reads a bound as a double, and then as an int64


class Unenforceable(Exception):
    """The message names the property and the reason."""


def tidied(schema: Schema) -> Schema:
    """The schema without what rules nothing out, and with the types that it plainly means."""
    # An `$id` is often a mere title, which is no URI. Only a `$ref` can give it a use.
    unused = _ANNOTATIONS if _refers_by_id(schema) else _ANNOTATIONS | {"$id"}

    def tidy(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        given = {
            k: v for k, v in part.items() if k not in unused and (v is not None or k == "const")
        }
        given = _with_parts(given, tidy)
        kept = {k: _in_range(k, v) for k, v in given.items() if not _is_idle(k, v, given)}
        if not kept.keys() & {"type", "enum", "const"}:
            if "properties" in kept:
                kept["type"] = "object"
            elif "items" in kept:
                kept["type"] = "array"
        return kept

    tidy_schema: Schema = tidy(schema)
    return tidy_schema


def mended(schema: Schema, probe: Probe, lenient: bool) -> Schema:
    """A tidied schema without the parts that llguidance refuses.

    If `lenient`, each such keyword is dropped, so the result allows more than the schema does.
    Otherwise a branch that has one is dropped, so it allows less, and one that no branch avoids
    raises `Unenforceable`.
    """
    if probe(schema) is None:
        return schema
    try:
        result: Schema = _Mender(schema, probe, lenient).mend_root()
    except RecursionError:  # a chain of hundreds of references
        result = schema
    return loosest(schema) if lenient and probe(result) else result


def loosest(schema: Schema) -> Schema:
    """What a lenient schema is held to when nothing more of it can be enforced."""
    return {"type": schema["type"]} if schema.get("type") in ("object", "array") else {}


class _Mender:
    """Changes a copy of the schema in place, so that its references stay true."""

    def __init__(self, schema: Schema, probe: Probe, lenient: bool) -> None:
        self._root = copy.deepcopy(schema)
        self._probe = probe
        self._lenient = lenient
        self._faults: dict[int, str | None] = {}  # of the parts seen so far, by their identity

    def mend_root(self) -> Schema:
        if fault := self._mend(self._root, ()):
            raise Unenforceable(fault)
        return self._root

    def _mend(self, part: Any, path: tuple[str, ...]) -> str | None:
        """What is still wrong with `part`. `path` has the properties that lead to it."""
        if not isinstance(part, dict):
            return None
        if id(part) not in self._faults:
            self._faults[id(part)] = None  # a part may refer to itself
            self._faults[id(part)] = self._mend_own(part, path) or self._mend_inner(part, path)
        return self._faults[id(part)]

    def _mend_own(self, part: Schema, path: tuple[str, ...]) -> str | None:
        if isinstance(branches := part.get("oneOf"), list) and "anyOf" not in part:
            # llguidance takes a oneOf only if it sees that no value fits two of the branches, and
            # it does not follow references to see that.
            beside = {k: v for k, v in part.items() if k in ("type", "required")}
            outlines = [self._outline(branch, with_properties=True) for branch in branches]
            if self._lenient or self._probe(beside | {"oneOf": outlines}) is None:
                part["anyOf"] = part.pop("oneOf")
        own = _with_parts(
            {k: v for k, v in part.items() if k != "$ref"}, lambda inner: inner is not False
        )
        reason = self._probe(own)
        if reason and self._lenient:
            kept: Schema = {}
            for key in sorted(own.keys() - {"$defs", "definitions"}, key=_dearest_first):
                if self._probe(kept | {key: own[key]}):
                    del part[key]
                else:
                    kept[key] = own[key]
            return None
        return reason and _located(reason, path)

    def _mend_inner(self, part: Schema, path: tuple[str, ...]) -> str | None:
        if "$ref" in part:
            reference, referred = part["$ref"], target(self._root, part["$ref"])
            if referred is None and self._lenient:
                del part["$ref"]
            elif referred is None and str(reference).startswith("#/"):
                return _located(f"there is nothing at {reference:.200}", path)
            elif fault := self._mend(referred, path):
                return fault
        for key, value in part.items():
            if key == "anyOf" and isinstance(value, list):
                faults = [self._mend(branch, path) for branch in value]
                sound = [branch for branch, fault in zip(value, faults, strict=True) if not fault]
                # An optional value that could only ever be null would be a wrong answer.
                if any(faults) and all(branch == {"type": "null"} for branch in sound):
                    return next(filter(None, faults))
                part[key] = sound
            elif key in ("properties", "patternProperties") and isinstance(value, dict):
                for name, inner in value.items():
                    if fault := self._mend(inner, (*path, name)):
                        return fault
            elif key in _UNNAMED:
                for inner in value if isinstance(value, list) else [value]:
                    if fault := self._mend(inner, path):
                        return fault
        return None

    def _outline(self, part: Any, with_properties: bool = False) -> Any:
        """What tells a branch from the others. It allows all that the branch does, and more."""
        if isinstance(part, dict) and "$ref" in part:
            part = target(self._root, part["$ref"])
        if not isinstance(part, dict):
            return part is not False
        outline = {k: v for k, v in part.items() if k in ("type", "const", "enum", "required")}
        if with_properties and isinstance(properties := part.get("properties"), dict):
            outline["properties"] = {k: self._outline(v) for k, v in properties.items()}
        return outline


def target(root: Schema, reference: Any) -> Any:
    """What a JSON pointer into a schema leads to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = {str(at): item for at, item in enumerate(found)}
        if not isinstance(found, dict):
            return None
        found = found.get(step.replace("~1", "/").replace("~0", "~"))
    return found


def _located(reason: str, path: tuple[str, ...]) -> str:
    return f"the property {'.'.join(path):.200}: {reason}" if path else reason


def _dearest_first(keyword: str) -> tuple[bool, str]:
    """Of two keywords that llguidance cannot take together, the one that gives the shape stays."""
    return keyword not in ("type", "properties", "required", "items"), keyword


def _with_parts(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    """A copy in which each schema that it holds directly has been through `change`."""
    changed = dict(schema)
    for key, value in schema.items():
        if key in _NAMED and isinstance(value, dict):
            changed[key] = {name: change(inner) for name, inner in value.items()}
        elif key in _UNNAMED:
            changed[key] = list(map(change, value)) if isinstance(value, list) else change(value)
    return changed


def _refers_by_id(value: Any) -> bool:
    if isinstance(value, dict):
        reference = value.get("$ref")
        if isinstance(reference, str) and not reference.startswith("#"):
            return True
        return any(map(_refers_by_id, value.values()))
    return isinstance(value, list) and any(map(_refers_by_id, value))


def _is_idle(keyword: str, value: Any, schema: Schema) -> bool:
    if keyword == "format":
        return value not in _FORMATS
    if keyword in _NEEDS_ONE_OF:
        return not schema.keys() & _NEEDS_ONE_OF[keyword]
    if keyword in _UPPER_SIZES and isinstance(value, int | float):
        return value >= _ENDLESS_SIZE
    if keyword in _BOUND_SIGNS and isinstance(value, int | float):
        return _BOUND_SIGNS[keyword] * value >= _ENDLESS_BOUND
    return value in _IDLE_VALUES.get(keyword, ())


def _in_range(keyword: str, value: Any) -> Any:
    """A number as llguidance can take it. A bound only moves inwards, so answers stay valid."""
    if keyword in _SIZES and isinstance(value, float) and value.is_integer():
        return int(value)
    sign = _BOUND_SIGNS.get(keyword)
    if sign and isinstance(value, int | float) and sign * value > _WIDEST_BOUND:
        return sign * _WIDEST_BOUND
    return value
