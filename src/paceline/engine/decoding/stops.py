"""Finds stop strings in text that arrives piece by piece."""

from collections.abc import Sequence


class StopScanner:
    """Passes text on as soon as it cannot be part of a stop string, and nothing past a stop."""

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""  # the longest end of the text that a stop starts with
        self.found: str | None = None

    def push(self, piece: str) -> str:
        """Take more text, and return what is now safe to send."""
        text = self._held + piece
        # The stop that ends first wins, so that the cut is the same however the text was split.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.found = text[start:end]
            return text[len(self._held) : end] if self._keep_stop else text[:start]
        safe = next((at for at in range(len(text)) if self._starts_a_stop(text[at:])), len(text))
        self._held = text[safe:]
        return piece if self._keep_stop else text[:safe]

    def flush(self) -> str:
        """The text is over, so what was held back was no stop after all."""
        held, self._held = self._held, ""
        return "" if self.found or self._keep_stop else held

    def _starts_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
