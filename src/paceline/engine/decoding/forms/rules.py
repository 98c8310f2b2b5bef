"""Collects the rules of a Lark grammar, and names them."""

from paceline.engine.decoding.forms.markers import Markers, lark_piece, literal

ANY_TEXT = "/(?s:.*)/"


class Rules:
    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def rule(self, *choices: str, lazy: bool = False) -> str:
        """A lazy rule is one lexeme, which ends as soon as it can and wins over any greedy one."""
        return self._named("r", "[lazy]" if lazy else "", " | ".join(choices))

    def terminal(self, body: str) -> str:
        return self._named("T", "", body)

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Some `text` that does not hold a declared `marker`, and then the marker."""
        first, *others = self.markers.pieces(marker)
        if isinstance(first, int):
            start = f"{self.terminal(text)} {lark_piece(first)}"
        else:
            start = self.rule(f"{self.without(first, text)} {literal(first)}", lazy=True)
        return " ".join([start, *map(lark_piece, others)])

    def without(self, marker: str, text: str) -> str:
        """A lazy rule stops at the first marker only if any text may come before that."""
        if text == ANY_TEXT:
            return self.terminal(text)
        return self.terminal(f"({text}) & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})")

    def _named(self, prefix: str, options: str, body: str) -> str:
        key = prefix + options, body
        if key not in self._names:
            self._names[key] = name = self.new_name(prefix)
            self.lines.append(f"{name}{options}: {body}")
        return self._names[key]
