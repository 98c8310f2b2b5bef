"""Takes a JSON Schema apart into branches of one type each, for notations other than JSON."""

from collections.abc import Collection, Iterator
from itertools import combinations
from typing import Any

from paceline.engine.decoding.grammar import MAX_SCHEMA_KEYS
from paceline.engine.decoding.schemas import Schema, Unenforceable, target

_TYPES = ("string", "number", "boolean", "null", "array", "object")

_TYPE_OF = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_UNSUPPORTED = frozenset(
    {
        *("not", "if", "uniqueItems", "contains", "additionalItems", "unevaluatedItems"),
        *("propertyNames", "patternProperties", "minProperties", "maxProperties"),
        *("unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    }
)
_DEFINITIONS = ("$defs", "definitions")


class SchemaBranches:
    """A branch has one `type` and no references or combinations, though its parts may."""

    def __init__(self, root: Schema, lenient: bool) -> None:
        """If `lenient`, what cannot be enforced is passed over, and else it is `Unenforceable`."""
        self.root = root
        self.lenient = lenient
        self._steps = 0

    def of(self, schema: Any) -> list[Schema]:
        self._steps = 0
        try:
            return list(self._branches(schema))
        except RecursionError:
            raise Unenforceable("it refers to itself without end") from None

    def of_property(self, name: str) -> list[Schema]:
        """The branches of one of the root's properties. If those are unknown, it is anything."""
        try:
            own = [
                part(whole, "properties", {}).get(name, whole.get("additionalProperties", {}))
                for whole in self.of(self.root)
            ]
            return [branch for schema in own for branch in self.of(schema)] or self.of({})
        except Unenforceable:
            return self.of({})

    def _branches(self, schema: Any) -> Iterator[Schema]:
        self._steps += 1
        if self._steps > MAX_SCHEMA_KEYS:  # a few references can make billions
            raise Unenforceable(f"it has more than {MAX_SCHEMA_KEYS} branches")
        if schema is False:
            return
        if not isinstance(schema := {} if schema is True else schema, dict):
            raise Unenforceable("a schema must be an object")
        if not self.lenient and (unsupported := schema.keys() & _UNSUPPORTED):
            raise Unenforceable(f"{min(unsupported)} is not supported")
        if "$ref" in schema:
            if (referred := target(self.root, schema["$ref"])) is None:
                raise Unenforceable(f"there is nothing at {schema['$ref']!s:.200}")
            yield from self._branches(self._merged(schema, "$ref", referred))
        elif "allOf" in schema:
            yield from self._branches(self._merged(schema, "allOf", *part(schema, "allOf", [])))
        elif key := next((key for key in ("anyOf", "oneOf") if key in schema), None):
            yield from self._either(schema, key)
        elif "const" in schema or "enum" in schema:
            yield from _listed(schema)
        else:
            yield from (schema | {"type": kind} for kind in _types(schema) or _TYPES)

    def _either(self, schema: Schema, key: str) -> list[Schema]:
        """A choice that cannot be enforced is left out, unless that leaves nothing but null."""
        groups, fault = [], None
        for choice in part(schema, key, []):
            try:
                groups.append(list(self._branches(self._merged(schema, key, choice))))
            except Unenforceable as error:
                if self.lenient or self._steps > MAX_SCHEMA_KEYS:
                    raise
                fault = error
        branches = [branch for group in groups for branch in group]
        if fault and (key == "oneOf" or all(branch["type"] == "null" for branch in branches)):
            raise fault
        if key == "oneOf" and not self.lenient:
            pairs = ((a, b) for one, other in combinations(groups, 2) for a in one for b in other)
            if any(_may_overlap(*pair) for pair in pairs):
                raise Unenforceable("the branches of its oneOf overlap")
        return branches

    def _merged(self, schema: Schema, key: str, *others: Any) -> Any:
        """`schema`, with `others` in place of its `key`."""
        merged = {k: v for k, v in schema.items() if k != key and k not in _DEFINITIONS}
        for other in others:
            if not isinstance(other, dict):
                if other is True:
                    continue
                return other
            clashes = [k for k in other.keys() & merged.keys() if other[k] != merged[k]]
            if clashes and not self.lenient:
                raise Unenforceable(f"{key} gives {min(clashes)} a second value")
            both = part(merged, "properties", {}) | part(other, "properties", {})
            merged |= other | ({"properties": both} if both else {})
        return merged


def part(schema: Schema, key: str, default: Any) -> Any:
    """A keyword's value, which must be of the same kind as its default."""
    value = schema.get(key, default)
    if type(value) is not type(default) or (type(value) is int and value < 0):
        raise Unenforceable(f"{key} has a value that JSON Schema does not allow")
    return value


def has_type(value: object, types: Collection[str]) -> bool:
    kind = _TYPE_OF[type(value)]
    return kind in types or (kind == "integer" and "number" in types)


def _types(schema: Schema) -> list[str]:
    types = [schema["type"]] if isinstance(schema.get("type"), str) else part(schema, "type", [])
    if any(kind not in (*_TYPES, "integer") for kind in types):
        raise Unenforceable("type has a value that JSON Schema does not allow")
    return types


def _listed(schema: Schema) -> Iterator[Schema]:
    """A branch with an `enum` for each type of plain value, and one for each array or object."""
    types = _types(schema) or _TYPES
    plain: dict[str, list[Any]] = {}
    for value in [schema["const"]] if "const" in schema else part(schema, "enum", []):
        if isinstance(value, dict) and "object" in types:
            properties = {key: {"const": item} for key, item in value.items()}
            closed = {"required": list(value), "additionalProperties": False}
            yield {"type": "object", "properties": properties, **closed}
        elif isinstance(value, list) and "array" in types:
            items, size = [{"const": item} for item in value], len(value)
            yield {"type": "array", "prefixItems": items, "minItems": size, "maxItems": size}
        elif has_type(value, types):
            plain.setdefault(_TYPE_OF[type(value)], []).append(value)
    yield from ({"type": kind, "enum": values} for kind, values in plain.items())


def _may_overlap(one: Schema, other: Schema) -> bool:
    """Branches are told apart by their types, their values, or the values of a required tag."""
    if one["type"] != other["type"]:
        return {one["type"], other["type"]} == {"integer", "number"}
    tags = [name for name in part(one, "required", []) if name in part(other, "required", [])]
    mine, theirs = part(one, "properties", {}), part(other, "properties", {})
    pairs = [(one, other), *((mine.get(str(tag)), theirs.get(str(tag))) for tag in tags)]
    return not any(
        (a := _values(first)) and (b := _values(second)) and not any(each in b for each in a)
        for first, second in pairs
    )


def _values(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else list(part(schema, "enum", []))
