"""A tool's schema as Lark rules, for the families that do not write arguments as JSON.

llguidance compiles schemas only to JSON. So objects, arrays and unquoted strings are written out
here, and numbers and quoted strings are left to it.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from paceline.engine.decoding.forms.arguments import FUNCTION_END, PARAMETER_END
from paceline.engine.decoding.forms.branches import SchemaBranches, part
from paceline.engine.decoding.forms.families import GEMMA_QUOTE
from paceline.engine.decoding.forms.markers import literal
from paceline.engine.decoding.forms.rules import ANY_TEXT, Rules
from paceline.engine.decoding.grammar import MAX_STRING_CHARACTERS, json_rule
from paceline.engine.decoding.schemas import Schema, Unenforceable

MAX_LISTED_PROPERTIES = 64  # a rule of llguidance's remembers which have been written in 64 bits

Path = tuple[str, ...]

_ANY_KEY = r"/[A-Za-z0-9_][A-Za-z0-9_.@\/ -]*/"
_SINGLE_QUOTED = r"/'([^'\\]|\\(?s:.))*'/"
_ALL_VALUES: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_NUMBER_KEYS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_STRING_KEYS = ("minLength", "maxLength", "pattern", "format")

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_HOURS = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOURS})"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": rf"{_HOST}(\.{_HOST})*",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_HOST}(\.{_HOST})*",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:\/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
}


@dataclass(frozen=True, slots=True)
class _Members:
    """How the members of an object are laid out."""

    keys: tuple[tuple[str, str], ...]  # what may come before and after a key
    separator: str
    barred: str  # characters that would end a key too soon


_GEMMA = _Members((("", ":"),), ",", ":=")
_DICT = _Members((('"', '": '), ("'", "': ")), ", ", "\"'\\\n")
_KEYWORDS = _Members((("", "="),), ", ", ":=")
_TAGS = _Members((("\n<parameter=", ">\n"),), "", ">")


class ArgumentGrammar:
    """The rules for one tool's arguments, in the notation that a `CallForm` names."""

    def __init__(self, rules: Rules, notation: str, schema: SchemaBranches, tool: str) -> None:
        self._rules = rules
        self._notation = notation
        self._schema = schema
        self._tool = tool
        self._nested: dict[str, str] = {}  # the rules of arrays and objects, which may recur

    def arguments(self) -> str:
        """Raises `Unenforceable`, with a message that names the property."""
        return self._choice(self._schema.root, (), self._whole)

    def _whole(self, branch: Schema, path: Path) -> str:
        if branch["type"] != "object":
            raise Unenforceable("its parameters must be an object")
        if self._notation == "gemma":
            return self._branch(branch, path)
        if self._notation == "python":
            return f'{self._members(branch, path, _KEYWORDS, self._branch)} ")"'
        end = self._rules.markers.lark("\n" + FUNCTION_END)
        return f"{self._members(branch, path, _TAGS, self._tagged)} {end}"

    def _choice(self, schema: Any, path: Path, write: Callable[[Schema, Path], str]) -> str:
        """A rule for any of a schema's branches that can be enforced."""
        written, fault, only_null = [], None, True
        try:
            branches = self._schema.of(schema)
        except Unenforceable as error:
            branches, fault = [], error
        for branch in branches:
            known = len(self._nested)
            try:
                written.append(write(branch, path))
                only_null &= branch["type"] == "null"
            except Unenforceable as error:
                fault = error
                self._nested = dict(list(self._nested.items())[:known])  # they may refer to it
        if written and not (fault and (only_null or self._schema.lenient)):
            return self._rules.rule(*written)
        if self._schema.lenient:
            types = sorted({branch["type"] for branch in branches} if path else {"object"})
            return self._choice({"type": types}, path, write)
        reason = str(fault or "no value can satisfy it")
        located = not path or reason.startswith("the property ")
        raise Unenforceable(reason if located else f"{_property(path)}: {reason}")

    def _branch(self, branch: Schema, path: Path) -> str:
        kind = branch["type"]
        if kind in ("array", "object"):
            key = json.dumps(branch)
            if key not in self._nested:
                self._nested[key] = name = self._rules.new_name()
                body = self._array(branch, path) if kind == "array" else self._object(branch, path)
                self._rules.lines.append(f"{name}: {body}")
            return self._nested[key]
        if kind == "string":
            return self._string(branch, path)
        values = branch.get("enum") or _ALL_VALUES.get(kind)
        if values is None:
            return self._as_json(branch, _NUMBER_KEYS, path)
        # Templates print None, and some True, as Python does, and so the models have learnt both.
        spellings = dict.fromkeys(text for one in values for text in (json.dumps(one), repr(one)))
        return self._rules.rule(*map(literal, spellings))

    def _tagged(self, branch: Schema, path: Path) -> str:
        """A parameter's value and its closing tag."""
        end = literal("\n" + PARAMETER_END)
        if branch["type"] != "string":
            return f"{self._branch(branch, path)} {end}"
        if (text := self._raw_text(branch)) == ANY_TEXT:
            return self._rules.until(PARAMETER_END)
        return self._rules.rule(f"{self._rules.without(PARAMETER_END, text)} {end}", lazy=True)

    def _string(self, branch: Schema, path: Path) -> str:
        if self._notation == "gemma":
            quote = self._rules.markers.lark(GEMMA_QUOTE)
            return f"{quote} {self._rules.until(GEMMA_QUOTE, self._raw_text(branch))}"
        if values := branch.get("enum"):
            quoted = [json.dumps(value, ensure_ascii=False) for value in values]
            quoted += [f"'{value}'" for value in values if not {"'", "\\"} & set(value)]
            return self._rules.terminal(" | ".join(map(literal, quoted)))
        double = self._as_json(branch, _STRING_KEYS, path)
        if branch.keys() & _STRING_KEYS:
            return double
        return self._rules.rule(double, self._rules.terminal(_SINGLE_QUOTED))

    def _raw_text(self, branch: Schema) -> str:
        """The body of a terminal for a string that has no escapes."""
        if values := branch.get("enum"):
            return " | ".join(map(literal, values))
        demands = []
        if branch.keys() & {"minLength", "maxLength"}:
            least, most = _bounds(branch, "minLength", "maxLength")
            demands.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
        if "pattern" in branch:
            demands.append(_search(part(branch, "pattern", "")))
        if (name := part(branch, "format", "")) and name not in _FORMATS:
            raise Unenforceable(f"the format {name:.200} is not supported for this model")
        demands += [f"/{_FORMATS[name]}/"] if name else []
        if not demands:
            return ANY_TEXT
        text = " & ".join(f"({demand})" for demand in demands)
        if reason := _refusal(text):
            raise Unenforceable(reason)
        return text

    def _as_json(self, branch: Schema, keywords: tuple[str, ...], path: Path) -> str:
        limits = {key: branch[key] for key in keywords if key in branch}
        of = f"the tool {self._tool}, {_property(path)}" if limits else ""
        schema = {"type": branch["type"], **limits}
        return self._rules.rule(json_rule(schema, "tools", self._schema.lenient and bool(of), of))

    def _array(self, branch: Schema, path: Path) -> str:
        comma = literal("," if self._notation == "gemma" else ", ")
        item = partial(self._choice, path=path, write=self._branch)
        least, most = _bounds(branch, "minItems", "maxItems")
        leading = part(branch, "prefixItems", [])[:most]
        others = branch.get("items", True)
        if others is False or most == len(leading):
            if least > len(leading):
                raise Unenforceable("no value can satisfy it")
            rest = ""
        else:
            leading = leading or [others]
            more = "" if most is None else most - len(leading)
            rest = f"({comma} {item(others)}){{{max(least - len(leading), 0)},{more}}}"
            rest = "" if more == 0 else rest
        for at in reversed(range(len(leading))):
            rest = f"{comma if at else ''} {item(leading[at])} {rest}"
            rest = self._rules.rule(rest) + ("?" if at >= least else "")
        return f'"[" {rest} "]"'

    def _object(self, branch: Schema, path: Path) -> str:
        layout = _GEMMA if self._notation == "gemma" else _DICT
        return f'"{{" {self._members(branch, path, layout, self._branch)} "}}"'

    def _members(
        self, branch: Schema, path: Path, layout: _Members, write: Callable[[Schema, Path], str]
    ) -> str:
        """Each listed property at most once and in any order, and then any others."""

        def member(key: str, schema: Any, name: str) -> str:
            keys = (f"{literal(before)} {key} {literal(after)}" for before, after in layout.keys)
            value = self._choice(schema, (*path, name), write)
            return self._rules.rule(f"{self._rules.terminal(' | '.join(keys))} {value}")

        listed = part(branch, "properties", {})
        required = list(dict.fromkeys(map(str, part(branch, "required", []))))
        others = branch.get("additionalProperties", not listed)
        optional = [name for name in listed if name not in required and listed[name] is not False]
        names = required + optional
        if len(names) > MAX_LISTED_PROPERTIES:
            raise Unenforceable(f"it lists more than {MAX_LISTED_PROPERTIES} properties")
        for name in names:
            if not name or name[0] in " ,)]}" or set(name) & set(layout.barred):
                raise Unenforceable(f"this model cannot write the name {name!r:.200}")
        unlisted = branch.get("additionalProperties", True)
        members = [member(literal(name), listed.get(name, unlisted), name) for name in names]
        separator = literal(layout.separator) if layout.separator else ""
        choices, after = [], ""
        if others is not False:
            taken = f" & ~({' | '.join(map(literal, [*listed, *required]))})"
            key = self._rules.terminal(_ANY_KEY + (taken if listed or required else ""))
            other = member(key, others, "*")
            after = f"({separator} {other})*"
            choices += [] if required else [f"{other} {after}"]
        if members:
            choices.append(f"{self._in_any_order(members, len(required), separator)} {after}")
        return self._rules.rule(*choices) + ("" if required else "?") if choices else ""

    def _in_any_order(self, members: list[str], required: int, separator: str) -> str:
        """One or more of `members`, with all the first `required`. A bit marks each as written."""
        rest = self._rules.new_name()
        choices = [f'"" %if is_ones([0:{required}])' if required else '""']
        choices += [
            f"{separator} {one} {rest}::set_bit({at}) %if bit_clear({at})"
            for at, one in enumerate(members)
        ]
        self._rules.lines.append(f"{rest}::_: {' | '.join(choices)}")
        return self._rules.rule(*(f"{one} {rest}::{1 << at:#x}" for at, one in enumerate(members)))


def _property(path: Path) -> str:
    return f"the property {'.'.join(path):.200}"


def _bounds(branch: Schema, low: str, high: str) -> tuple[int, int | None]:
    least, most = part(branch, low, 0), part(branch, high, 0) if high in branch else None
    if most is not None and least > most:
        raise Unenforceable("no value can satisfy it")
    return least, most


def _search(pattern: str) -> str:
    """JSON Schema finds a pattern anywhere in a string, and Lark matches the whole of it."""
    import llguidance  # kept out of the launch

    if len(pattern) > MAX_STRING_CHARACTERS:
        raise Unenforceable(f"its pattern has over {MAX_STRING_CHARACTERS} characters")
    before = "" if "^" in pattern.replace("[^", "") else ANY_TEXT
    after = "" if "$" in pattern else ANY_TEXT
    return f"{before} /{llguidance.regex_to_lark(pattern, 'dw') or '(?:)'}/ {after}"


@lru_cache(maxsize=256)  # an agent sends the same tools with every turn
def _refusal(terminal: str) -> str | None:
    from paceline.engine.decoding.grammar_matcher import refusal  # which imports llguidance

    return refusal(f"start: T\nT: {terminal}")
